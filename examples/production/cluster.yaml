# Two replicasets that elect their masters, and a router. README.md says how to start them.

config:
  context:
    replicator_password: {from: env, env: REPLICATOR_PASSWORD}
    storage_password: {from: env, env: STORAGE_PASSWORD}
    shop_password: {from: env, env: SHOP_PASSWORD}

credentials:
  users:
    replicator:
      password: '{{ context.replicator_password }}'
      roles: [replication]
    # Routers, storages and the `vshard` command connect to the storages as this user.
    storage:
      password: '{{ context.storage_password }}'
      roles: [sharding]
    # The application connects to the router as this one.
    shop:
      password: '{{ context.shop_password }}'
      privileges:
        - permissions: [execute]
          lua_call: [crud.insert, crud.replace, crud.update, crud.delete, crud.get, crud.select, crud.count]
        - permissions: [read, write]
          spaces: [customers, orders]

iproto:
  advertise:
    peer: {login: replicator}
    sharding: {login: storage}

feedback: {enabled: false}
log: {to: file}

sharding:
  # It can never change. Choose a hundred times the most replicasets that you will have.
  bucket_count: 1000

groups:
  storages:
    sharding: {roles: [storage]}
    roles: [roles.vshard, roles.crud-storage, schema]
    roles_cfg:
      roles.vshard:
        rebalancer_max_sending: 10
        rebalancer_max_bytes_per_second: 50000000
    memtx: {memory: 268435456}
    replication:
      failover: election
      election_timeout: 1
    replicasets:
      east:
        sharding: {weight: 1}
        instances:
          east1: {iproto: {listen: [{uri: '127.0.0.1:3311'}]}}
          east2: {iproto: {listen: [{uri: '127.0.0.1:3312'}]}}
          east3: {iproto: {listen: [{uri: '127.0.0.1:3313'}]}}
      west:
        sharding: {weight: 1}
        instances:
          west1: {iproto: {listen: [{uri: '127.0.0.1:3321'}]}}
          west2: {iproto: {listen: [{uri: '127.0.0.1:3322'}]}}
          west3: {iproto: {listen: [{uri: '127.0.0.1:3323'}]}}
  routers:
    sharding: {roles: [router]}
    roles: [roles.vshard, roles.crud-router]
    replicasets:
      router:
        instances:
          router1: {iproto: {listen: [{uri: '127.0.0.1:3300'}]}}
