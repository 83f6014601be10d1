# A Tarantool 3 cluster: a router, a replicaset that elects its leader, and a lone storage.
# Start each instance in a terminal of its own, from an empty directory:
#
#   tarantool --config path/to/cluster.yaml --name storage-a-1
#
# Then call `vshard.router.bootstrap()` on the router, through `tt connect` or net.box.

credentials:
  users:
    replicator:
      password: change-me-1
      roles: [replication]
    storage:
      password: change-me-2
      roles: [sharding]
    client:
      password: change-me-3
      roles: [super]

feedback:
  enabled: false

iproto:
  listen:
    - uri: 'unix/:./{{ instance_name }}.iproto'
  advertise:
    peer:
      login: replicator
    sharding:
      login: storage

sharding:
  bucket_count: 300

groups:
  storages:
    sharding:
      roles: [storage]
    replicasets:
      storage-a:
        replication:
          failover: election
          election_timeout: 1
        instances:
          storage-a-1: {}
          storage-a-2: {}
          storage-a-3: {}
      storage-b:
        # The rebalancer runs on this replicaset's master.
        sharding:
          roles: [storage, rebalancer]
        instances:
          storage-b-1: {}
  routers:
    sharding:
      roles: [router]
    replicasets:
      router:
        instances:
          router-1: {}
