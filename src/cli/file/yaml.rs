//! Builds a tree from YAML. Scalars mean what they mean to Tarantool: `yes` is true, and `off`
//! and `True` are strings.

use std::collections::{HashMap, HashSet};

use rmpv::Value;
use saphyr_parser::{Event, Parser, ScalarStyle, StrInput};
use vshard::config::Remark;
use vshard::limits;

use super::at_line;

struct Reader<'a> {
    events: Parser<'a, StrInput<'a>>,
    line: usize,
    anchors: HashMap<usize, Value>,
    /// Copies count too, or a few aliases of aliases would fill the memory.
    values: usize,
    first_merge: Option<usize>,
}

fn plain_scalar(text: &str) -> Value {
    let hexadecimal = || i64::from_str_radix(text.strip_prefix("0x")?, 16).ok();
    let float = || text.parse::<f64>().ok().filter(|number| number.is_finite());
    match text {
        "~" | "null" => Value::Nil,
        "true" | "yes" => true.into(),
        "false" | "no" => false.into(),
        ".inf" | "inf" => f64::INFINITY.into(),
        _ => (text.parse::<i64>().ok().or_else(hexadecimal).map(Value::from))
            .or_else(|| float().map(Value::from))
            .unwrap_or_else(|| text.into()),
    }
}

impl<'a> Reader<'a> {
    fn refusal(&self, text: impl Into<String>) -> Remark {
        at_line(self.line, text)
    }

    fn next(&mut self) -> Result<Event<'a>, Remark> {
        let Some(next) = self.events.next() else { return Ok(Event::StreamEnd) };
        let (event, span) =
            next.map_err(|e| at_line(e.marker().line(), format!("is not YAML: {}", e.info())))?;
        self.line = span.start.line();
        Ok(event)
    }

    /// Counts one value towards the limits. A long string counts as many.
    fn charge(&mut self, length: usize, depth: usize) -> Result<(), Remark> {
        self.values += 1 + length / 64;
        if depth > limits::CONFIG_DEPTH {
            return Err(self.refusal(format!("is nested deeper than {}", limits::CONFIG_DEPTH)));
        }
        if self.values > limits::CONFIG_VALUES {
            return Err(self.refusal(format!("makes over {} values", limits::CONFIG_VALUES)));
        }
        Ok(())
    }

    fn copy(&mut self, value: &Value, depth: usize) -> Result<Value, Remark> {
        self.charge(value.as_slice().map_or(0, <[u8]>::len), depth)?;
        let mut copy = |value| self.copy(value, depth + 1);
        Ok(match value {
            Value::Array(items) => Value::Array(items.iter().map(copy).collect::<Result<_, _>>()?),
            Value::Map(pairs) => {
                let pairs = pairs.iter().map(|(key, item)| Ok((copy(key)?, copy(item)?)));
                Value::Map(pairs.collect::<Result<_, Remark>>()?)
            }
            scalar => scalar.clone(),
        })
    }

    /// The next value, or nothing at the end of the list, map or document that holds it.
    fn value(&mut self, depth: usize) -> Result<Option<Value>, Remark> {
        self.charge(0, depth)?;
        let (value, anchor) = match self.next()? {
            Event::Scalar(text, style, anchor, tag) => {
                let is_text = style != ScalarStyle::Plain || tag.is_some_and(|t| t.suffix == "str");
                (if is_text { (*text).into() } else { plain_scalar(&text) }, anchor)
            }
            Event::SequenceStart(anchor, _) => {
                let items = std::iter::from_fn(|| self.value(depth + 1).transpose());
                (Value::Array(items.collect::<Result<_, _>>()?), anchor)
            }
            Event::MappingStart(anchor, _) => (self.mapping(depth + 1)?, anchor),
            Event::Alias(anchor) => {
                let original = self.anchors.remove(&anchor);
                let original = original.ok_or(self.refusal("refers to the value that holds it"))?;
                let copy = self.copy(&original, depth)?;
                self.anchors.insert(anchor, original);
                (copy, 0)
            }
            _ => return Ok(None),
        };
        if anchor != 0 {
            let copy = self.copy(&value, depth)?;
            self.anchors.insert(anchor, copy);
        }
        Ok(Some(value))
    }

    fn mapping(&mut self, depth: usize) -> Result<Value, Remark> {
        let (mut pairs, mut bases) = (Vec::new(), Vec::new());
        while let Some(key) = self.value(depth)? {
            let is_merge = key.as_str() == Some("<<");
            self.first_merge = self.first_merge.or(is_merge.then_some(self.line));
            match self.value(depth)?.unwrap_or(Value::Nil) {
                Value::Array(several) if is_merge => bases.extend(several),
                one if is_merge => bases.push(one),
                item => pairs.push((key, item)),
            }
        }
        // A map's own keys win, and then those of the earlier base.
        let mut keys: HashSet<_> = pairs.iter().map(|(key, _)| key.to_string()).collect();
        for base in bases {
            let Value::Map(inherited) = base else { return Err(self.refusal("<< takes maps")) };
            pairs.extend(inherited.into_iter().filter(|(key, _)| keys.insert(key.to_string())));
        }
        Ok(Value::Map(pairs))
    }
}

pub fn read(text: &str, warnings: &mut Vec<Remark>) -> Result<Value, Remark> {
    let events = Parser::new_from_str(text);
    let mut reader =
        Reader { events, line: 1, anchors: HashMap::new(), values: 0, first_merge: None };
    let mut tree = None;
    loop {
        match reader.next()? {
            Event::DocumentStart(_) => {
                let line = reader.line;
                let document = reader.value(0)?.filter(|v| !v.is_nil() && v.as_str() != Some(""));
                if document.is_some() && std::mem::replace(&mut tree, document).is_some() {
                    return Err(at_line(line, "begins a second document; a config is one"));
                }
            }
            Event::StreamEnd => break,
            _ => {}
        }
    }
    warnings.extend(reader.first_merge.map(|line| {
        at_line(line, "<< is merged here, but Tarantool's own YAML reader leaves it as a key")
    }));
    Ok(tree.unwrap_or(Value::Nil))
}
