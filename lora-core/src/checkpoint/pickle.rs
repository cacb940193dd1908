//! Parses a Python pickle into plain data. Nothing in it is run.
//!
//! Objects live in one list and point at each other by index. So a hostile file can neither multiply itself through
//! the memo nor overflow the stack by nesting, both of which candle's reader allows.

use std::collections::HashMap;
use std::io::{BufRead, Read};

/// A state dict takes about 20 objects a tensor.
const MAX_OBJECTS: usize = 4_000_000;
/// A pickle holds only names and shapes; the data lies outside it.
const MAX_BYTES: u64 = 64 << 20;

/// An object's index in its [`Pickle`].
pub(super) type Id = usize;

#[derive(Debug)]
pub(super) enum Object {
    Int(i64),
    Text(String),
    /// A class or function, as `module.name`.
    Global(String),
    /// A tuple, list or set.
    Sequence(Vec<Id>),
    /// Keys and values in turn.
    Dict(Vec<Id>),
    Call {
        function: Id,
        arguments: Id,
    },
    /// A reference to data outside the pickle.
    Persistent(Id),
    /// A value that says nothing about a tensor, such as a float.
    Other,
}

#[derive(Debug, Default)]
pub(super) struct Pickle {
    objects: Vec<Object>,
    stack: Vec<Id>,
    marks: Vec<usize>,
    memo: HashMap<u64, Id>,
}

const DAMAGED: &str = "its pickle is damaged";

impl Pickle {
    /// Reads up to the end of one pickle, and gives its outermost object too.
    pub(super) fn parse(input: &mut impl BufRead) -> Result<(Self, Id), String> {
        let mut input = Input(input.take(MAX_BYTES));
        let mut pickle = Self::default();
        loop {
            match input.number(1)? as u8 {
                b'.' => return pickle.pop().map(|root| (pickle, root)),
                opcode => pickle.step(opcode, &mut input)?,
            }
            if pickle.objects.len().max(pickle.stack.len()).max(pickle.marks.len()) > MAX_OBJECTS {
                return Err(format!("its pickle passes the limit of {MAX_OBJECTS} objects"));
            }
        }
    }

    pub(super) fn get(&self, id: Id) -> &Object {
        &self.objects[id]
    }

    pub(super) fn objects(&self) -> &[Object] {
        &self.objects
    }

    /// Applies one opcode. Their names are those of Python's `pickletools`.
    fn step(&mut self, opcode: u8, input: &mut Input<impl BufRead>) -> Result<(), String> {
        let object = match opcode {
            0x80 => return input.number(1).map(drop), // PROTO
            0x95 => return input.number(8).map(drop), // FRAME
            b'(' => {
                self.marks.push(self.stack.len());
                return Ok(());
            }
            b'q' => return self.remember(input.number(1)?), // BINPUT
            b'r' => return self.remember(input.number(4)?), // LONG_BINPUT
            0x94 => return self.remember(self.memo.len() as u64), // MEMOIZE
            b'h' => return self.recall(input.number(1)?),   // BINGET
            b'j' => return self.recall(input.number(4)?),   // LONG_BINGET
            b'b' | b'0' => return self.pop().map(drop),     // BUILD, whose state holds no tensors; POP
            b'a' => return self.pop_last(1).and_then(|items| self.extend(items)), // APPEND
            b's' => return self.pop_last(2).and_then(|items| self.extend(items)), // SETITEM
            b'e' | b'u' | 0x90 => return self.pop_marked().and_then(|items| self.extend(items)), // their plurals
            b'N' | 0x88 | 0x89 => Object::Other,            // NONE, NEWTRUE, NEWFALSE
            b'G' => input.number(8).map(|_| Object::Other)?, // BINFLOAT
            b'C' => input.counted(1).map(|_| Object::Other)?, // SHORT_BINBYTES
            b'B' => input.counted(4).map(|_| Object::Other)?, // BINBYTES
            b'K' => Object::Int(input.number(1)? as i64),   // BININT1
            b'M' => Object::Int(input.number(2)? as i64),   // BININT2
            b'J' => Object::Int(i64::from(input.number(4)? as i32)), // BININT
            0x8a => long(&input.counted(1)?),               // LONG1
            b'U' | 0x8c => Object::Text(text(&input.counted(1)?)), // SHORT_BINSTRING, SHORT_BINUNICODE
            b'T' | b'X' => Object::Text(text(&input.counted(4)?)), // BINSTRING, BINUNICODE
            b'c' => Object::Global(format!("{}.{}", input.line()?, input.line()?)), // GLOBAL
            0x93 => self.stack_global()?,
            b')' | b']' | 0x8f => Object::Sequence(Vec::new()), // an empty tuple, list or set
            b't' | b'l' | 0x91 => Object::Sequence(self.pop_marked()?), // TUPLE, LIST, FROZENSET
            0x85..=0x87 => Object::Sequence(self.pop_last(usize::from(opcode - 0x84))?), // TUPLE1 to TUPLE3
            b'}' => Object::Dict(Vec::new()),
            b'd' => Object::Dict(self.pop_marked()?),
            b'Q' => Object::Persistent(self.pop()?), // BINPERSID
            b'R' | 0x81 => self.call()?,             // REDUCE, NEWOBJ
            other => return Err(format!("its pickle has the unknown opcode {other:#04x}")),
        };
        self.stack.push(self.objects.len());
        self.objects.push(object);
        Ok(())
    }

    fn call(&mut self) -> Result<Object, String> {
        let (arguments, function) = (self.pop()?, self.pop()?);
        Ok(match self.get(function) {
            Object::Global(name) if name == "collections.OrderedDict" => Object::Dict(Vec::new()),
            _ => Object::Call { function, arguments },
        })
    }

    fn stack_global(&mut self) -> Result<Object, String> {
        let (name, module) = (self.pop()?, self.pop()?);
        match (self.get(module), self.get(name)) {
            (Object::Text(module), Object::Text(name)) if module.len() + name.len() < 256 => {
                Ok(Object::Global(format!("{module}.{name}")))
            }
            _ => Err(DAMAGED.to_owned()),
        }
    }

    fn extend(&mut self, items: Vec<Id>) -> Result<(), String> {
        let container = *self.stack.last().ok_or(DAMAGED)?;
        if let Object::Sequence(present) | Object::Dict(present) = &mut self.objects[container] {
            present.extend(items);
        }
        Ok(())
    }

    fn remember(&mut self, key: u64) -> Result<(), String> {
        self.memo.insert(key, *self.stack.last().ok_or(DAMAGED)?);
        if self.memo.len() > self.objects.len() { Err(DAMAGED.to_owned()) } else { Ok(()) }
    }

    fn recall(&mut self, key: u64) -> Result<(), String> {
        self.stack.push(*self.memo.get(&key).ok_or(DAMAGED)?);
        Ok(())
    }

    fn pop(&mut self) -> Result<Id, String> {
        Ok(self.stack.pop().ok_or(DAMAGED)?)
    }

    fn pop_last(&mut self, count: usize) -> Result<Vec<Id>, String> {
        let start = self.stack.len().checked_sub(count).ok_or(DAMAGED)?;
        Ok(self.stack.drain(start..).collect())
    }

    fn pop_marked(&mut self) -> Result<Vec<Id>, String> {
        let mark = self.marks.pop().ok_or(DAMAGED)?;
        self.pop_last(self.stack.len().checked_sub(mark).ok_or(DAMAGED)?)
    }
}

fn text(bytes: &[u8]) -> String {
    String::from_utf8_lossy(bytes).into_owned()
}

/// A little-endian integer in two's complement.
fn long(bytes: &[u8]) -> Object {
    let sign = if bytes.last().is_some_and(|&top| top >= 0x80) { -1 } else { 0 };
    match bytes.len() {
        0..=8 => Object::Int(bytes.iter().rev().fold(sign, |value, &byte| value << 8 | i64::from(byte))),
        _ => Object::Other,
    }
}

struct Input<R>(R);

const CUT_OFF: &str = "its pickle is cut off, or passes the limit of 64 MiB";

impl<R: BufRead> Input<R> {
    /// An unsigned little-endian integer of `width` bytes.
    fn number(&mut self, width: usize) -> Result<u64, String> {
        let mut bytes = [0; 8];
        self.0.read_exact(&mut bytes[..width]).map_err(|_| CUT_OFF)?;
        Ok(u64::from_le_bytes(bytes))
    }

    /// Bytes that follow their count. Memory grows with what is there, not with what is claimed.
    fn counted(&mut self, width: usize) -> Result<Vec<u8>, String> {
        let count = self.number(width)?;
        let mut bytes = Vec::new();
        match (&mut self.0).take(count).read_to_end(&mut bytes) {
            Ok(read) if read as u64 == count => Ok(bytes),
            _ => Err(CUT_OFF.to_owned()),
        }
    }

    fn line(&mut self) -> Result<String, String> {
        let mut bytes = Vec::new();
        (&mut self.0).take(256).read_until(b'\n', &mut bytes).map_err(|_| CUT_OFF)?;
        Ok(text(bytes.strip_suffix(b"\n").ok_or(DAMAGED)?))
    }
}
