//! Alerts about replicasets whose sharded spaces differ from the others'.

use std::cmp::Reverse;

use super::alert::{Alert, Name, list, some_of};
use super::scene::Scene;
use crate::config::ReplicasetId;
use crate::schema::Schema;

/// One alert for each schema that is not the most common one.
pub fn alerts(scene: &Scene) -> Vec<Alert> {
    let mut groups: Vec<(&Schema, Vec<&ReplicasetId>)> = Vec::new();
    for shard in &scene.shards {
        let digest = shard.master_report().and_then(|report| report.schema_digest.as_ref());
        let Some(schema) = digest.and_then(|digest| scene.survey.schemas.get(digest)) else {
            continue;
        };
        match groups.iter_mut().find(|(known, _)| *known == schema) {
            Some((_, holders)) => holders.push(shard.id),
            None => groups.push((schema, vec![shard.id])),
        }
    }
    groups.sort_by_key(|(schema, holders)| Reverse((holders.len(), schema.0.len())));
    let Some(((typical, most), others)) = groups.split_first() else { return Vec::new() };
    let alerts = others.iter().map(|(schema, holders)| {
        let (differences, these, those) = (schema.differences(typical), list(holders), list(most));
        let effect = match (schema.hazard(typical).is_some(), typical.hazard(schema).is_some()) {
            (true, true) => "No bucket can move between the two".to_owned(),
            (true, false) => format!("No bucket can move from {these} to the others"),
            (false, true) => format!("No bucket can move from the others to {these}"),
            (false, false) => "This stops no move".to_owned(),
        };
        let message = format!(
            "the sharded spaces of {these} differ from those of {those}: {}. {effect}",
            some_of(&differences, differences.len(), "; ")
        );
        let advice = "Finish the migration, so that every replicaset has the same fields and \
                      indexes in the same order. Moves then go on by themselves.";
        let alert = Alert::new(Name::SchemaDrift, message, advice);
        if let [only] = holders[..] { alert.at(only) } else { alert }
    });
    alerts.collect()
}
