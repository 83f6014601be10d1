-- Gives a described cluster names as keys; for `Cluster.start`'s option `prepare`.

return function(cluster)
    cluster.config.identification_mode = 'name_as_key'
    cluster.config.sharding = {}
    for _, replicaset in ipairs(cluster.replicasets) do
        replicaset.id, replicaset.config.replicas = replicaset.name, {}
        cluster.config.sharding[replicaset.id] = replicaset.config
        for _, node in ipairs(replicaset) do
            node.id, node.config.name = node.name, nil
            replicaset.config.replicas[node.id] = node.config
        end
    end
end
