//! Changes one value of a JSON text, which changes of bytes rarely do without breaking its syntax.

use rand::prelude::*;
use serde_json::{Value, json};

/// Nothing if it is no JSON, and at times even so, to leave the syntax its turn.
pub fn json(text: &[u8], seed: u32) -> Option<Vec<u8>> {
    let rng = &mut SmallRng::seed_from_u64(seed.into());
    let mut value = serde_json::from_slice(text).ok().filter(|_| rng.random_bool(0.7))?;
    let other = somewhere(&mut value, rng).clone();
    change(&mut value, other, rng);
    serde_json::to_vec(&value).ok()
}

fn somewhere<'a>(value: &'a mut Value, rng: &mut SmallRng) -> &'a mut Value {
    let len = value.as_array().map(Vec::len).or(value.as_object().map(|fields| fields.len()));
    let Some(len) = len.filter(|&len| len > 0 && rng.random_bool(0.9)) else { return value };
    let at = rng.random_range(0..len);
    match value {
        Value::Object(fields) => somewhere(fields.values_mut().nth(at).unwrap(), rng),
        items => somewhere(&mut items[at], rng),
    }
}

fn change(root: &mut Value, other: Value, rng: &mut SmallRng) {
    // An adapter's record is JSON within a string, beside dozens of tensors.
    let record = "/__metadata__/candle_tune";
    if let Some(Value::String(text)) = root.pointer_mut(record).filter(|_| rng.random())
        && let Some(changed) = json(text.as_bytes(), rng.random())
    {
        return *text = String::from_utf8(changed).unwrap();
    }
    let edges = json!([
        null,
        true,
        false,
        "",
        "é",
        [],
        {},
        [0],
        -1,
        0,
        1,
        2,
        3,
        0.5,
        1e-300,
        1e300,
        65_536,
        i32::MAX,
        u32::MAX,
        1_u64 << 32,
        1_u64 << 62,
        i64::MIN,
        u64::MAX
    ]);
    match (somewhere(root, rng), rng.random_range(0..4)) {
        (Value::Array(items), 0) => items.push(other),
        (Value::Array(items), 1) => drop(items.pop()),
        (value, 2) => *value = other,
        (value, _) => *value = edges.as_array().unwrap().choose(rng).unwrap().clone(),
    }
}
