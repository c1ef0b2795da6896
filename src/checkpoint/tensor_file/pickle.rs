//! Reads a Python pickle as data. A call is written down, and never made.
//!
//! candle's reader allocates whatever length a file declares, copies an object each time that it is
//! referred to, and skips what it does not understand.

use std::collections::HashMap;
use std::io::{BufRead, Read};

/// Why a file cannot be read, to follow "is damaged:".
pub(super) type Damage = String;

/// A model's pickle has about twenty objects and a hundred bytes per tensor.
const MAX_OBJECTS: usize = 1 << 20;
const MAX_BYTES: u64 = 16 << 20;

/// An object's place in its [`Pickle`]. With these for references, nothing is copied or recursive.
#[derive(Clone, Copy)]
pub(super) struct Id(u32);

pub(super) enum Object {
    Int(i64),
    Text(String),
    /// A tuple or a list.
    Items(Vec<Id>),
    /// Keys and values in turn.
    Dict(Vec<Id>),
    /// A class or a function, as `module.name`.
    Global(String),
    Call {
        function: Id,
        arguments: Id,
    },
    /// A reference to data outside the pickle.
    Persistent(Id),
    None,
    /// A value that no tensor's description needs.
    Other,
}

pub(super) struct Pickle {
    objects: Vec<Object>,
    pub root: Id,
}

impl std::ops::Index<Id> for Pickle {
    type Output = Object;

    fn index(&self, id: Id) -> &Object {
        &self.objects[id.0 as usize]
    }
}

impl Pickle {
    /// Reads one pickle of protocol 2 or later, and nothing after it.
    pub fn read(input: &mut impl BufRead) -> Result<Self, Damage> {
        let mut machine = Machine {
            input: input.take(MAX_BYTES),
            objects: Vec::new(),
            stack: Vec::new(),
            marks: Vec::new(),
            memo: HashMap::new(),
        };
        for _ in 0..2 * MAX_OBJECTS {
            match machine.number::<1>()? as u8 {
                b'.' => return Ok(Self { root: machine.pop()?, objects: machine.objects }),
                _ if machine.objects.len() == MAX_OBJECTS => break,
                code => machine.step(code)?,
            }
        }
        Err("its pickle is far larger than any model's".into())
    }

    /// The classes and functions that it names.
    pub fn globals(&self) -> impl Iterator<Item = &str> {
        self.objects.iter().filter_map(|object| match object {
            Object::Global(name) => Some(name.as_str()),
            _ => None,
        })
    }

    pub fn size(&self, id: Id) -> Option<usize> {
        let Object::Int(number) = self[id] else { return None };
        number.try_into().ok()
    }

    pub fn text(&self, id: Id) -> Option<&str> {
        let Object::Text(text) = &self[id] else { return None };
        Some(text)
    }

    pub fn global(&self, id: Id) -> Option<&str> {
        let Object::Global(name) = &self[id] else { return None };
        Some(name)
    }

    pub fn items(&self, id: Id) -> Option<&[Id]> {
        let Object::Items(items) = &self[id] else { return None };
        Some(items)
    }

    /// The function's name and its arguments.
    pub fn call(&self, id: Id) -> Option<(&str, &[Id])> {
        let Object::Call { function, arguments } = self[id] else { return None };
        self.global(function).zip(self.items(arguments))
    }
}

struct Machine<R> {
    input: R,
    objects: Vec<Object>,
    stack: Vec<Id>,
    /// Heights of the stack.
    marks: Vec<usize>,
    memo: HashMap<u64, Id>,
}

fn malformed() -> Damage {
    "its pickle is malformed".into()
}

fn unfinished() -> Damage {
    "its pickle breaks off".into()
}

impl<R: BufRead> Machine<R> {
    /// Carries out one opcode, named here as in Python's `pickletools`.
    fn step(&mut self, code: u8) -> Result<(), Damage> {
        let object = match code {
            0x80 => return self.number::<1>().map(drop), // PROTO
            0x95 => return self.number::<8>().map(drop), // FRAME
            b'(' => {
                self.marks.push(self.stack.len()); // MARK
                return Ok(());
            }
            b'b' => return self.pop().map(drop), // BUILD sets attributes, which no tensor needs
            b'q' | b'r' | 0x94 | b'h' | b'j' => return self.use_memo(code),
            b'a' | b'e' | b's' | b'u' => return self.extend(code),

            b'N' => Object::None,
            0x88 | 0x89 => Object::Other, // NEWTRUE, NEWFALSE
            b'G' => self.number::<8>().map(|_| Object::Other)?, // BINFLOAT
            b'K' => Object::Int(self.number::<1>()? as i64), // BININT1
            b'M' => Object::Int(self.number::<2>()? as i64), // BININT2
            b'J' => Object::Int((self.number::<4>()? as i32).into()), // BININT
            0x8a => long(&self.counted::<1>()?), // LONG1
            b'U' | 0x8c => text(self.counted::<1>()?)?, // SHORT_BINSTRING, SHORT_BINUNICODE
            b'T' | b'X' => text(self.counted::<4>()?)?, // BINSTRING, BINUNICODE

            b')' | b']' => Object::Items(Vec::new()), // EMPTY_TUPLE, EMPTY_LIST
            b'}' => Object::Dict(Vec::new()),
            b't' => Object::Items(self.pop_to_mark()?),
            0x85..=0x87 => Object::Items(self.pop_some(usize::from(code - 0x84))?), // TUPLE1 to 3
            b'c' => Object::Global(format!("{}.{}", self.line()?, self.line()?)),
            0x93 => {
                // STACK_GLOBAL
                let [name, module] =
                    [self.pop()?, self.pop()?].map(|id| &self.objects[id.0 as usize]);
                let (Object::Text(module), Object::Text(name)) = (module, name) else {
                    return Err(malformed());
                };
                Object::Global(format!("{module:.200}.{name:.200}"))
            }
            b'R' | 0x81 => {
                // REDUCE, NEWOBJ
                let (arguments, function) = (self.pop()?, self.pop()?);
                match &self.objects[function.0 as usize] {
                    Object::Global(name) if name == "collections.OrderedDict" => {
                        Object::Dict(Vec::new())
                    }
                    _ => Object::Call { function, arguments },
                }
            }
            b'Q' => Object::Persistent(self.pop()?), // BINPERSID
            _ => {
                return Err(format!(
                    "its pickle has the opcode {code:#04x}, which no dictionary of tensors needs"
                ));
            }
        };
        self.stack.push(Id(self.objects.len() as u32));
        self.objects.push(object);
        Ok(())
    }

    /// BINPUT, LONG_BINPUT and MEMOIZE; BINGET and LONG_BINGET.
    fn use_memo(&mut self, code: u8) -> Result<(), Damage> {
        let key = match code {
            b'q' | b'h' => self.number::<1>()?,
            b'r' | b'j' => self.number::<4>()?,
            _ => self.memo.len() as u64,
        };
        if matches!(code, b'h' | b'j') {
            self.stack.push(*self.memo.get(&key).ok_or_else(malformed)?);
        } else {
            self.memo.insert(key, *self.stack.last().ok_or_else(malformed)?);
        }
        Ok(())
    }

    /// APPEND and APPENDS; SETITEM and SETITEMS.
    fn extend(&mut self, code: u8) -> Result<(), Damage> {
        let new = match code {
            b'a' => self.pop_some(1)?,
            b's' => self.pop_some(2)?,
            _ => self.pop_to_mark()?,
        };
        let target = self.stack.last().ok_or_else(malformed)?;
        match (&mut self.objects[target.0 as usize], code) {
            (Object::Items(items), b'a' | b'e') => items.extend(new),
            (Object::Dict(items), b's' | b'u') if new.len().is_multiple_of(2) => items.extend(new),
            // An object of some class, which is refused later by that name.
            (Object::Call { .. }, _) => {}
            _ => return Err(malformed()),
        }
        Ok(())
    }

    fn pop(&mut self) -> Result<Id, Damage> {
        self.stack.pop().ok_or_else(malformed)
    }

    fn pop_some(&mut self, count: usize) -> Result<Vec<Id>, Damage> {
        Ok(self.stack.split_off(self.stack.len().checked_sub(count).ok_or_else(malformed)?))
    }

    fn pop_to_mark(&mut self) -> Result<Vec<Id>, Damage> {
        let mark = self.marks.pop().ok_or_else(malformed)?;
        self.pop_some(self.stack.len().checked_sub(mark).ok_or_else(malformed)?)
    }

    fn number<const BYTES: usize>(&mut self) -> Result<u64, Damage> {
        let mut bytes = [0; 8];
        self.input.read_exact(&mut bytes[..BYTES]).map_err(|_| unfinished())?;
        Ok(u64::from_le_bytes(bytes))
    }

    /// Bytes after their count. Memory grows with those that arrive, not with the count.
    fn counted<const BYTES: usize>(&mut self) -> Result<Vec<u8>, Damage> {
        let (count, mut bytes) = (self.number::<BYTES>()?, Vec::new());
        let read = self.input.by_ref().take(count).read_to_end(&mut bytes);
        if read.is_ok_and(|read| read as u64 == count) { Ok(bytes) } else { Err(unfinished()) }
    }

    fn line(&mut self) -> Result<String, Damage> {
        let mut line = String::new();
        self.input.by_ref().take(200).read_line(&mut line).map_err(|_| malformed())?;
        line.strip_suffix('\n').map(Into::into).ok_or_else(malformed)
    }
}

fn text(bytes: Vec<u8>) -> Result<Object, Damage> {
    String::from_utf8(bytes).map(Object::Text).map_err(|_| malformed())
}

/// A little-endian integer in two's complement, of any length.
fn long(bytes: &[u8]) -> Object {
    let mut wide = [if bytes.last() >= Some(&0x80) { 0xff } else { 0 }; 8];
    wide.get_mut(..bytes.len())
        .map(|low| low.copy_from_slice(bytes))
        .map_or(Object::Other, |()| Object::Int(i64::from_le_bytes(wide)))
}
