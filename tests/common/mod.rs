//! Configs written as JSON.

use serde_json::Value;
use vshard::config::{Config, parse};

pub fn value(json: &Value) -> rmpv::Value {
    serde::Deserialize::deserialize(json).expect("all of JSON is MessagePack")
}

/// Parses a config whose keys are names, giving an address to each instance that has none.
pub fn config(mut json: Value) -> Config {
    json["identification_mode"] = "name_as_key".into();
    for replicaset in json["sharding"].as_object_mut().unwrap().values_mut() {
        for (id, instance) in replicaset["replicas"].as_object_mut().unwrap() {
            instance["uri"] = format!("{id}:3301").into();
        }
    }
    parse(&value(&json)).unwrap_or_else(|error| panic!("{error}")).config
}
