//! Configs made by editing a good one. Whatever is accepted must be fit to select and plan with.

use rmpv::Value;
use vshard::config::{Config, parse};
use vshard::rebalancer::balance::{Load, Loads, initial_counts};
use vshard::rebalancer::plan::plan;
use vshard::rebalancer::select::{Masters, deciding_replicasets, select};

use super::{SECRET, assert_safe_to_print};

/// Keys and values that mean something somewhere in a config.
const WORDS: &str = "sharding replicas a b c a1 a2 b1 c1 uri listen name uuid zone master weight \
    rebalancer lock weights bucket_count shard_index rebalancer_mode identification_mode \
    rebalancer_disbalance_threshold rebalancer_max_sending rebalancer_max_receiving sync_timeout \
    master_catch_up_timeout \
    rebalancer_bucket_send_timeout connection_outdate_delay connection_fetch_schema box_cfg_mode \
    failover_ping_timeout failover_interval failover_sequential_fail_count discovery_mode \
    failover_replica_lag_limit sched_ref_quota sched_move_quota schema_management_mode \
    collect_lua_garbage login params transport auth_type auto manual off once name_as_key ssl \
    8a274925-a26d-47fc-9e1b-af88ce939412 8A274925-A26D-47FC-9E1B-AF88CE939412";
const NUMBERS: [f64; 9] = [-1.0, -0.0, 0.1, 1e-320, 1e-9, 5e7, 1e308, f64::INFINITY, f64::NAN];

/// Reads bytes as choices. Once they run out, every choice is the first.
struct Choices<'a>(&'a [u8]);

impl Choices<'_> {
    fn below(&mut self, count: usize) -> usize {
        self.0.split_off_first().map_or(0, |&byte| usize::from(byte) % count)
    }

    fn word(&mut self) -> Value {
        WORDS.split(' ').cycle().nth(self.below(64)).unwrap().into()
    }

    fn value(&mut self) -> Value {
        match self.below(12) {
            0 => Value::Nil,
            1 | 2 => (self.below(2) == 0).into(),
            3 => self.below(256).into(),
            4 => NUMBERS[self.below(NUMBERS.len())].into(),
            5 | 6 => self.word(),
            7 => uri(self.below(4)),
            8 => table([("uri", "host:9".into()), ("password", SECRET.into())]),
            9 => Value::Array(vec![self.word()]),
            10 => Value::Map(Vec::new()),
            _ if self.0.len() > 200 => Value::Ext(1, Vec::new()),
            _ => rmpv::decode::read_value(&mut self.0).unwrap_or(Value::Nil),
        }
    }

    /// Sets one key of one table somewhere under `place`.
    fn edit(&mut self, place: &mut Value) {
        let Value::Map(pairs) = place else { return };
        let mut tables: Vec<_> = pairs.iter_mut().filter(|(_, item)| item.is_map()).collect();
        if !tables.is_empty() && self.below(4) > 0 {
            let chosen = self.below(tables.len());
            return self.edit(&mut tables[chosen].1);
        }
        let key = if self.below(8) == 7 { self.value() } else { self.word() };
        pairs.retain(|(known, _)| *known != key);
        pairs.push((key, self.value()));
    }
}

fn table<const N: usize>(pairs: [(&str, Value); N]) -> Value {
    Value::Map(pairs.into_iter().map(|(key, value)| (key.into(), value)).collect())
}

fn uri(port: usize) -> Value {
    format!("user:{SECRET}@host:{port}").into()
}

fn good_config() -> Value {
    let instance = |port| table([("uri", uri(port))]);
    let a = table([("replicas", table([("a1", instance(1)), ("a2", instance(2))]))]);
    let b = table([("master", "auto".into()), ("replicas", table([("b1", instance(3))]))]);
    let c = table([("master", "auto".into()), ("replicas", table([("c1", instance(4))]))]);
    table([("sharding", table([("a", a), ("b", b), ("c", c)]))])
}

fn check_accepted(config: &Config, choices: &mut Choices) {
    assert!(!select(config, &Masters::new()).reason.contains(char::is_control));
    let flags = config.sharding.values().flat_map(|replicaset| {
        replicaset.instances.values().map(|i| i.rebalancer).chain([replicaset.rebalancer])
    });
    assert!(flags.filter(|flag| *flag == Some(true)).count() <= 1);
    for instance in config.sharding.values().flat_map(|replicaset| replicaset.instances.values()) {
        assert_safe_to_print(&format!("{:?}", instance.endpoint.uri));
    }
    if config.sharding.is_empty() {
        return;
    }
    assert_eq!(initial_counts(config).values().sum::<u32>(), config.bucket_count);

    let mut loads = Loads::new();
    for id in config.sharding.keys() {
        assert!(!deciding_replicasets(config, id).contains(id));
        let buckets = (choices.below(256) << choices.below(16)) as u32;
        loads.insert(id.clone(), Load { buckets, pinned: buckets * choices.below(5) as u32 / 4 });
    }
    let ideal = plan(config, &loads).ideal;
    assert_eq!(ideal.values().sum::<u32>(), loads.values().map(|load| load.buckets).sum::<u32>());
    assert!(loads.iter().all(|(id, load)| ideal[id] >= load.pinned));
}

/// Returns whether the config was accepted.
pub fn check(bytes: &[u8]) -> bool {
    if bytes.windows(SECRET.len()).any(|window| window == SECRET.as_bytes()) {
        return false;
    }
    let (mut choices, mut value) = (Choices(bytes), good_config());
    for _ in 0..choices.below(16) {
        choices.edit(&mut value);
    }
    let result = parse(&value);
    let remarks = match &result {
        Ok(parsed) => {
            check_accepted(&parsed.config, &mut choices);
            parsed.warnings.clone()
        }
        Err(error) => {
            assert!(!error.problems.is_empty());
            [error.problems.clone(), error.warnings.clone()].concat()
        }
    };
    remarks.iter().for_each(|remark| assert_safe_to_print(&remark.to_string()));
    result.is_ok()
}
