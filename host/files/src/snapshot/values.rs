//! A pickle's values, in flat arrays.
//!
//! A container holds its items' ids, so a shared reference costs four bytes and is never copied,
//! a cycle is harmless, and nothing recurses, not even on drop.

use super::PickleProblem;
use crate::limits;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(super) struct Id(u32);

impl Id {
    /// `None`, and all else that a snapshot has no use for, such as floats and negative numbers.
    pub(super) const OTHER: Self = Self(0);
    pub(super) const ZERO: Self = Self(1);
    pub(super) const ONE: Self = Self(2);
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Kind {
    /// A list, tuple or set.
    List,
    /// Its items are keys and values in turn.
    Dict,
}

/// Offsets fit in 32 bits, since each item and each byte of text takes a byte of the file.
#[derive(Clone, Copy)]
enum Value {
    Other,
    Number(u64),
    Text {
        start: u32,
        end: u32,
    },
    /// Most containers are filled at once, and their items lie side by side in `items`.
    Packed {
        kind: Kind,
        depth: u8,
        start: u32,
        end: u32,
    },
    /// One that was added to later has a vector of its own.
    Grown {
        kind: Kind,
        depth: u8,
        index: u32,
    },
}

pub(super) struct Values {
    values: Vec<Value>,
    text: Vec<u8>,
    items: Vec<Id>,
    grown: Vec<Vec<Id>>,
    grown_items: usize,
}

impl Values {
    pub(super) fn new() -> Self {
        let values = vec![Value::Other, Value::Number(0), Value::Number(1)];
        Self { values, text: Vec::new(), items: Vec::new(), grown: Vec::new(), grown_items: 0 }
    }

    fn add(&mut self, value: Value) -> Result<Id, PickleProblem> {
        if self.values.len() >= limits::VALUES {
            return Err(PickleProblem::TooManyValues);
        }
        self.values.push(value);
        Ok(Id(self.values.len() as u32 - 1))
    }

    pub(super) fn add_number(&mut self, number: u64) -> Result<Id, PickleProblem> {
        if number == 0 { Ok(Id::ZERO) } else { self.add(Value::Number(number)) }
    }

    pub(super) fn add_text(&mut self, text: &[u8]) -> Result<Id, PickleProblem> {
        let start = self.text.len() as u32;
        self.text.extend_from_slice(text);
        self.add(Value::Text { start, end: self.text.len() as u32 })
    }

    pub(super) fn add_container(&mut self, kind: Kind) -> Result<Id, PickleProblem> {
        self.add(Value::Packed { kind, depth: 1, start: 0, end: 0 })
    }

    /// Adds items to a container, which must be of this kind.
    pub(super) fn extend(&mut self, id: Id, kind: Kind, new: &[Id]) -> Result<(), PickleProblem> {
        if self.items(id, kind).is_none() || (kind == Kind::Dict && new.len() % 2 == 1) {
            return Err(PickleProblem::Damaged);
        }
        let depth = new.iter().map(|&item| self.depth(item) + 1).fold(self.depth(id), u8::max);
        if usize::from(depth) > limits::NESTING {
            return Err(PickleProblem::TooDeep);
        }
        self.values[id.0 as usize] = match self.get(id) {
            Value::Grown { index, .. } => {
                self.grown[index as usize].extend_from_slice(new);
                self.grown_items += new.len();
                Value::Grown { kind, depth, index }
            }
            Value::Packed { start, end, .. } if start != end => {
                self.grown.push([&self.items[start as usize..end as usize], new].concat());
                self.grown_items += (end - start) as usize + new.len();
                Value::Grown { kind, depth, index: self.grown.len() as u32 - 1 }
            }
            _ => {
                let start = self.items.len() as u32;
                self.items.extend_from_slice(new);
                Value::Packed { kind, depth, start, end: self.items.len() as u32 }
            }
        };
        Ok(())
    }

    fn get(&self, id: Id) -> Value {
        self.values[id.0 as usize]
    }

    fn depth(&self, id: Id) -> u8 {
        match self.get(id) {
            Value::Packed { depth, .. } | Value::Grown { depth, .. } => depth,
            _ => 0,
        }
    }

    pub(super) fn number(&self, id: Id) -> Option<u64> {
        if let Value::Number(number) = self.get(id) { Some(number) } else { None }
    }

    pub(super) fn text(&self, id: Id) -> Option<&[u8]> {
        let Value::Text { start, end } = self.get(id) else { return None };
        Some(&self.text[start as usize..end as usize])
    }

    pub(super) fn items(&self, id: Id, wanted: Kind) -> Option<&[Id]> {
        match self.get(id) {
            Value::Packed { kind, start, end, .. } if kind == wanted => {
                Some(&self.items[start as usize..end as usize])
            }
            Value::Grown { kind, index, .. } if kind == wanted => Some(&self.grown[index as usize]),
            _ => None,
        }
    }

    /// The items of all containers together.
    pub(super) fn total_items(&self) -> usize {
        self.items.len() + self.grown_items
    }

    /// The memory that the values take.
    pub(super) fn bytes(&self) -> usize {
        let containers = size_of_val(&self.values[..]) + size_of_val(&self.grown[..]);
        containers + self.text.len() + self.total_items() * size_of::<Id>()
    }
}
