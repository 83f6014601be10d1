# Two replicasets; the rebalancer is placed by hand.
identification_mode: name_as_key
bucket_count: 300
rebalancer_mode: manual
sharding:
  east:
    master: &auto auto
    rebalancer: ~
    replicas:
      east1: {uri: 'storage:hunter2-secret@127.0.0.1:3301'}
      east2:
        uri: storage:hunter2-secret@127.0.0.1:3302
  west:
    master: *auto
    weight: 2.5
    lock: yes
    rebalancer: true
    replicas:
      west1:
        uri: {uri: '127.0.0.1:3303', login: storage, password: hunter2-secret}
