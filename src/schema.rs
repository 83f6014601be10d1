//! The sharded spaces of a replicaset, and how those of two replicasets differ. A row travels as
//! bytes, so what its fields mean is up to the schema of the replicaset that has it.

use serde::{Deserialize, Serialize};

use crate::text::excerpt;

/// lua/vshard/storage/bucket/rows/description.lua makes it.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Schema(pub Vec<Space>);

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Space {
    pub name: String,
    pub fields: Vec<Field>,
    /// In the order of their numbers, so the primary one is first.
    pub indexes: Vec<Index>,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Field {
    pub name: String,
    /// In words, such as "nullable string".
    pub kind: String,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Index {
    pub id: u32,
    pub name: String,
    /// In words, such as "unique TREE".
    pub kind: String,
    pub parts: Vec<Part>,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Part {
    /// The field's number, with any path and collation: all that tells one key from another.
    pub source: String,
    /// In words, such as "descending integer".
    pub kind: String,
}

fn quoted(name: &str) -> String {
    format!("'{}'", excerpt(name, 80))
}

impl Index {
    fn key(&self) -> String {
        let sources: Vec<_> = self.parts.iter().map(|part| part.source.as_str()).collect();
        sources.join(", ")
    }

    fn describe(&self) -> String {
        let parts: Vec<_> = self.parts.iter().map(|p| format!("{} {}", p.source, p.kind)).collect();
        excerpt(format!("{} on ({})", self.kind, parts.join(", ")), 200)
    }
}

impl Space {
    /// Tarantool itself judges types, constraints and secondary keys, for each row that arrives.
    fn hazard(&self, destination: &Self) -> Option<String> {
        for (number, field) in (1..).zip(&self.fields) {
            let there = destination.fields.get(number - 1).map(|field| &field.name);
            if there != Some(&field.name) {
                let there =
                    there.map_or("has no name".to_owned(), |it| format!("is {}", quoted(it)));
                let here = quoted(&field.name);
                return Some(format!(
                    "field {number} is {here} at the source, but {there} at the destination"
                ));
            }
        }
        let [here, there] = [self, destination].map(|space| space.indexes.first().map(Index::key));
        (here != there).then(|| {
            let [here, there] = [here, there].map(|key| excerpt(key.unwrap_or_default(), 200));
            format!("the primary key is ({here}) at the source, but ({there}) at the destination")
        })
    }

    fn differences(&self, expected: &Self) -> Vec<String> {
        let mut phrases = Vec::new();
        for number in 1..=self.fields.len().max(expected.fields.len()) {
            let pair = [self, expected].map(|space| space.fields.get(number - 1));
            phrases.push(match pair {
                [Some(found), Some(wanted)] if found.name != wanted.name => {
                    format!(
                        "field {number} is {}, not {}",
                        quoted(&found.name),
                        quoted(&wanted.name)
                    )
                }
                [Some(found), Some(wanted)] if found.kind != wanted.kind => {
                    let [is, not] = [found, wanted].map(|field| excerpt(&field.kind, 80));
                    format!("field {} is {is}, not {not}", quoted(&found.name))
                }
                [Some(found), None] => format!("field {} is extra", quoted(&found.name)),
                [None, Some(wanted)] => format!("field {} is missing", quoted(&wanted.name)),
                _ => continue,
            });
        }
        for wanted in &expected.indexes {
            let name = quoted(&wanted.name);
            let Some(found) = self.indexes.iter().find(|index| index.name == wanted.name) else {
                phrases.push(format!("index {name} is missing"));
                continue;
            };
            // crud chooses an index on the router, and names it to every storage by its number.
            if found.id != wanted.id {
                phrases
                    .push(format!("index {name} has the number {}, not {}", found.id, wanted.id));
            }
            if (&found.kind, &found.parts) != (&wanted.kind, &wanted.parts) {
                phrases.push(format!(
                    "index {name} is {}, not {}",
                    found.describe(),
                    wanted.describe()
                ));
            }
        }
        let is_extra = |index: &&Index| expected.indexes.iter().all(|it| it.name != index.name);
        let extra = self.indexes.iter().filter(is_extra);
        phrases.extend(extra.map(|index| format!("index {} is extra", quoted(&index.name))));
        phrases
    }
}

impl Schema {
    fn space(&self, name: &str) -> Option<&Space> {
        self.0.iter().find(|space| space.name == name)
    }

    /// Why rows must not go from here to there, if they would lose their space or their meaning.
    pub fn hazard(&self, destination: &Self) -> Option<String> {
        self.0.iter().find_map(|space| match destination.space(&space.name) {
            Some(there) => {
                Some(format!("in space {}, {}", quoted(&space.name), space.hazard(there)?))
            }
            None => Some(format!("the destination has no sharded space {}", quoted(&space.name))),
        })
    }

    /// One phrase for each way in which this is not `expected`.
    pub fn differences(&self, expected: &Self) -> Vec<String> {
        let mut phrases = Vec::new();
        for wanted in &expected.0 {
            let name = quoted(&wanted.name);
            match self.space(&wanted.name) {
                Some(found) => {
                    let each = found.differences(wanted).into_iter();
                    phrases.extend(each.map(|phrase| format!("in {name}, {phrase}")));
                }
                None => phrases.push(format!("{name} is missing, or has no shard index")),
            }
        }
        let extra = self.0.iter().filter(|space| expected.space(&space.name).is_none());
        phrases.extend(extra.map(|space| format!("{} is extra", quoted(&space.name))));
        phrases
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn schema(fields: &str, key: &str) -> Schema {
        let field = |name: &str| Field { name: name.into(), kind: "any".into() };
        let parts = vec![Part { source: key.into(), kind: "scalar".into() }];
        let primary = Index { id: 0, name: "pk".into(), kind: "unique TREE".into(), parts };
        let fields = fields.split_whitespace().map(field).collect();
        Schema(vec![Space { name: "orders".into(), fields, indexes: vec![primary] }])
    }

    #[test]
    fn rows_may_go_only_where_each_field_keeps_its_name_and_each_key_its_identity() {
        let source = schema("id tax", "1");
        assert_eq!(source.hazard(&source), None);
        assert_eq!(source.hazard(&schema("id tax discount", "1")), None);
        assert_eq!(Schema::default().hazard(&source), None);
        for (destination, words) in [
            (schema("id discount tax", "1"), "field 2 is 'tax' at the source, but is 'discount'"),
            (schema("id", "1"), "but has no name"),
            (schema("id tax", "1 by unicode_ci"), "the primary key is (1) at the source"),
            (Schema::default(), "no sharded space 'orders'"),
        ] {
            let hazard = source.hazard(&destination).unwrap();
            assert!(hazard.contains(words), "{hazard}");
            assert!(!source.differences(&destination).is_empty());
        }
    }
}
