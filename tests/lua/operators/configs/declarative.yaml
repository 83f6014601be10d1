# The same cluster as a Tarantool 3 config, with a router.
credentials:
  users:
    storage:
      password: hunter2-secret
      roles: [sharding]
iproto:
  advertise:
    sharding:
      login: storage
sharding:
  bucket_count: 300
  rebalancer_mode: manual
groups:
  storages:
    sharding:
      roles: [storage]
    replicasets:
      east:
        instances:
          east1:
            iproto:
              listen:
                - uri: 0.0.0.0:4301
                - uri: 127.0.0.1:3301
          east2:
            iproto:
              listen:
                - uri: 0.0.0.0:3302
              advertise:
                sharding:
                  uri: 127.0.0.1:3302
      west:
        sharding:
          roles: [storage, rebalancer]
          weight: 2.5
          lock: true
        instances:
          west1:
            iproto:
              listen:
                - uri: 127.0.0.1:3303
  routers:
    sharding:
      roles: [router]
    replicasets:
      front:
        instances:
          front1:
            iproto:
              listen:
                - uri: 127.0.0.1:3300
