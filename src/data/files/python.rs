//! Lists and dicts as Python and NumPy print them, which is how pandas writes them into a cell.

use serde_json::{Map, Value};

/// As for JSON.
const MAX_DEPTH: usize = 127;

/// `None` unless all of `text` is one literal. No code is run.
pub(super) fn parse(text: &str) -> Option<Value> {
    let mut parser = Parser { rest: text };
    let value = parser.value(MAX_DEPTH)?;
    parser.rest.trim().is_empty().then_some(value)
}

struct Parser<'a> {
    rest: &'a str,
}

impl<'a> Parser<'a> {
    fn eat(&mut self, token: &str) -> bool {
        let rest = self.rest.trim_start().strip_prefix(token);
        self.rest = rest.unwrap_or(self.rest);
        rest.is_some()
    }

    fn word(&mut self) -> &'a str {
        let is_in_word = |c: char| c.is_ascii_alphanumeric() || "+-._".contains(c);
        let text = self.rest.trim_start();
        self.rest = text.trim_start_matches(is_in_word);
        &text[..text.len() - self.rest.len()]
    }

    fn value(&mut self, depth: usize) -> Option<Value> {
        let depth = depth.checked_sub(1)?;
        if let Some((_, close)) = [("[", "]"), ("(", ")")].iter().find(|(open, _)| self.eat(open)) {
            let mut items = Vec::new();
            while !self.eat(close) {
                items.push(self.value(depth)?);
                // NumPy leaves the commas out.
                self.eat(",");
            }
            return Some(items.into());
        } else if self.eat("{") {
            let mut fields = Map::new();
            while !self.eat("}") {
                let key = self.value(depth)?;
                self.eat(":").then_some(())?;
                let key = key.as_str().map_or_else(|| key.to_string(), Into::into);
                fields.insert(key, self.value(depth)?);
                self.eat(",");
            }
            return Some(fields.into());
        } else if let Some(quote) = ["'", "\""].into_iter().find(|quote| self.eat(quote)) {
            return self.string(quote).map(Into::into);
        }
        match self.word() {
            "None" | "nan" => Some(Value::Null),
            "True" | "np.True_" => Some(true.into()),
            "False" | "np.False_" => Some(false.into()),
            // Such as `array([1], dtype=object)` and `np.int64(1)`.
            name if (name == "array" || name.starts_with("np.")) && self.eat("(") => {
                let value = self.value(depth)?;
                self.rest = self.rest.split_once(')')?.1;
                Some(value)
            }
            number => number.strip_suffix('.').unwrap_or(number).parse().ok().map(Value::Number),
        }
    }

    fn string(&mut self, quote: &str) -> Option<String> {
        let (mut text, mut chars) = (String::new(), self.rest.chars());
        loop {
            let next = match chars.next()? {
                '\\' => match chars.next()? {
                    'n' => '\n',
                    'r' => '\r',
                    't' => '\t',
                    same @ ('\\' | '\'' | '"') => same,
                    kind => {
                        let digits = [2, 4, 8]["xuU".find(kind)?];
                        let code: String = chars.by_ref().take(digits).collect();
                        char::from_u32(u32::from_str_radix(&code, 16).ok()?)?
                    }
                },
                end if quote.starts_with(end) => break,
                other => other,
            };
            text.push(next);
        }
        self.rest = chars.as_str();
        Some(text)
    }
}
