//! Inputs that the fuzzers and the property tests found.

use serde_json::{Value, json};
use vshard::config::parse;

use crate::checks::{SECRET, assert_safe_to_print};

/// All the problems and warnings of a config.
fn remarks(json: Value) -> String {
    let remarks = match parse(&serde::Deserialize::deserialize(json).unwrap()) {
        Ok(parsed) => parsed.warnings,
        Err(error) => [error.problems, error.warnings].concat(),
    };
    remarks.iter().map(|remark| format!("{remark}; ")).collect()
}

fn uri(port: u16) -> String {
    format!("user:{SECRET}@host:{port}")
}

#[test]
fn a_table_uri_at_the_wrong_level_keeps_its_password_hidden() {
    let text = remarks(json!({ "sharding": { "uri": "host:1", "password": SECRET } }));
    assert!(text.contains("sharding.password: found a password"), "{text}");
    assert_safe_to_print(&text);
}

#[test]
fn a_uri_that_serves_as_a_key_or_a_name_keeps_its_password_hidden() {
    let instance = |port| json!({ "uri": uri(port), "name": uri(9), "master": true });
    let replicas = json!({ uri(1): instance(1), uri(2): instance(2) });
    let text = remarks(json!({ "sharding": { "a": { "replicas": replicas } } }));
    assert!(text.contains("host:1 is marked already"), "{text}");
    assert!(text.contains("duplicate name 'host:9'"), "{text}");
    assert_safe_to_print(&text);
}
