//! The part of pickle's stack machine that builds plain data. It has no instruction that imports
//! or calls anything.
//!
//! General pickle crates build a tree, which copies a value for each reference to it. A snapshot
//! is mostly references to frames, and a hostile one can double its size at each level.

use super::Allowance;
use super::opcode::*;
use super::values::{Id, Kind, Values};
use crate::{Error, limits};
use std::io::{self, BufReader, Read};

/// How many bytes of a pickle are read between two looks at the memory taken.
const CHECK_INTERVAL: u64 = 1 << 16;

/// What is wrong with a pickle.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub enum PickleProblem {
    /// The protocol is not 2 to 5.
    #[error("the pickle's protocol is {0}, but must be from 2 to 5")]
    Protocol(u8),
    /// The file ends before the pickle does.
    #[error("the pickle is cut short; was the file still being written?")]
    Truncated,
    /// An instruction would run Python code.
    #[error(
        "the pickle asks to run Python code, which is never done; a memory snapshot holds only \
         dicts, lists, numbers and strings"
    )]
    Executes,
    /// An instruction is unknown, or makes no sense where it stands.
    #[error("the pickle is damaged")]
    Damaged,
    /// Containers nest too deeply.
    #[error("the pickle nests more than {} levels deep, which is past the limit", limits::NESTING)]
    TooDeep,
    /// The pickle has too many values, in all or in one batch.
    #[error(
        "the pickle has more than {} values, or {} in one batch, which is past the limit",
        limits::VALUES,
        limits::STACK
    )]
    TooManyValues,
}

enum Fault {
    Io(io::Error),
    Pickle(PickleProblem),
}

impl From<io::Error> for Fault {
    fn from(error: io::Error) -> Self {
        match error.kind() {
            io::ErrorKind::UnexpectedEof => Self::Pickle(PickleProblem::Truncated),
            _ => Self::Io(error),
        }
    }
}

impl From<PickleProblem> for Fault {
    fn from(problem: PickleProblem) -> Self {
        Self::Pickle(problem)
    }
}

/// Gives the pickle's values, and the outermost one.
pub(super) fn unpickle(source: &mut dyn Read, allowance: Allowance) -> Result<(Values, Id), Error> {
    let mut machine = Machine {
        source: BufReader::with_capacity(1 << 16, source),
        offset: 0,
        operand: Vec::new(),
        values: Values::new(),
        stack: Vec::new(),
        marks: Vec::new(),
        memo: Vec::new(),
    };
    let mut next_check = CHECK_INTERVAL;
    loop {
        let offset = machine.offset;
        if offset >= next_check {
            if machine.bytes() as u64 > allowance() {
                return Err(Error::Inflated);
            }
            next_check = offset + CHECK_INTERVAL;
        }
        match machine.step() {
            Ok(None) => {}
            Ok(Some(root)) => {
                // Gzip's checksum comes after the last instruction.
                io::copy(&mut machine.source.take(1), &mut io::sink())?;
                return Ok((machine.values, root));
            }
            Err(Fault::Io(error)) => return Err(error.into()),
            Err(Fault::Pickle(problem)) => return Err(Error::Pickle { offset, problem }),
        }
    }
}

struct Machine<'a> {
    source: BufReader<&'a mut dyn Read>,
    offset: u64,
    operand: Vec<u8>,
    values: Values,
    stack: Vec<Id>,
    marks: Vec<usize>,
    memo: Vec<Id>,
}

impl Machine<'_> {
    fn bytes(&self) -> usize {
        self.values.bytes() + size_of_val(&self.stack[..]) + size_of_val(&self.memo[..])
    }

    /// Runs one instruction, and gives the outermost value after the last.
    fn step(&mut self) -> Result<Option<Id>, Fault> {
        let opcode = self.unsigned::<1>()? as u8;
        match opcode {
            PROTO => match self.unsigned::<1>()? as u8 {
                2..=5 => {}
                other => return Err(PickleProblem::Protocol(other).into()),
            },
            FRAME => drop(self.unsigned::<8>()?),
            STOP => return Ok(Some(self.top()?)),
            MARK if self.marks.len() >= limits::NESTING => {
                return Err(PickleProblem::TooDeep.into());
            }
            MARK => self.marks.push(self.stack.len()),
            POP => self.stack.truncate(self.last(1)?),
            POP_MARK => self.pop_mark().map(|mark| self.stack.truncate(mark))?,
            MEMOIZE => self.memo.push(self.top()?),
            BINPUT => self.remember::<1>()?,
            LONG_BINPUT => self.remember::<4>()?,
            APPEND => self.fill(Kind::List, self.last(1)?)?,
            SETITEM => self.fill(Kind::Dict, self.last(2)?)?,
            APPENDS | ADDITEMS => self.pop_mark().and_then(|mark| self.fill(Kind::List, mark))?,
            SETITEMS => self.pop_mark().and_then(|mark| self.fill(Kind::Dict, mark))?,
            _ if self.stack.len() >= limits::STACK => {
                return Err(PickleProblem::TooManyValues.into());
            }
            _ => self.value(opcode).map(|value| self.stack.push(value))?,
        }
        Ok(None)
    }

    /// Runs an instruction that yields a value.
    fn value(&mut self, opcode: u8) -> Result<Id, Fault> {
        Ok(match opcode {
            BINGET => self.recall::<1>()?,
            LONG_BINGET => self.recall::<4>()?,
            DUP => self.top()?,
            NONE => Id::OTHER,
            NEWFALSE => Id::ZERO,
            NEWTRUE => Id::ONE,
            BININT1 => self.number::<1>(u8::MAX.into())?,
            BININT2 => self.number::<2>(u16::MAX.into())?,
            BININT => self.number::<4>(i32::MAX as u64)?,
            LONG1 => self.long::<1>()?,
            LONG4 => self.long::<4>()?,
            BINFLOAT => self.unsigned::<8>().map(|_| Id::OTHER)?,
            SHORT_BINUNICODE | SHORT_BINSTRING | SHORT_BINBYTES => self.text::<1>()?,
            BINUNICODE | BINSTRING | BINBYTES => self.text::<4>()?,
            BINUNICODE8 | BINBYTES8 | BYTEARRAY8 => self.text::<8>()?,
            EMPTY_LIST | EMPTY_TUPLE | EMPTY_SET => self.values.add_container(Kind::List)?,
            EMPTY_DICT => self.values.add_container(Kind::Dict)?,
            TUPLE1 => self.collect(Kind::List, self.last(1)?)?,
            TUPLE2 => self.collect(Kind::List, self.last(2)?)?,
            TUPLE3 => self.collect(Kind::List, self.last(3)?)?,
            LIST | TUPLE | FROZENSET => {
                self.pop_mark().and_then(|at| self.collect(Kind::List, at))?
            }
            DICT => self.pop_mark().and_then(|mark| self.collect(Kind::Dict, mark))?,
            _ if EXECUTING.contains(&opcode) => return Err(PickleProblem::Executes.into()),
            _ => return Err(PickleProblem::Damaged.into()),
        })
    }

    fn unsigned<const BYTES: usize>(&mut self) -> io::Result<u64> {
        let mut bytes = [0; 8];
        self.source.read_exact(&mut bytes[..BYTES])?;
        self.offset += BYTES as u64;
        Ok(u64::from_le_bytes(bytes))
    }

    /// Reads a length, and that many bytes. Memory grows with the bytes, not with the claim.
    fn read_operand<const BYTES: usize>(&mut self) -> io::Result<()> {
        let mut left = self.unsigned::<BYTES>()?;
        if left > limits::MAX_FILE_BYTES {
            return Err(io::ErrorKind::UnexpectedEof.into());
        }
        self.offset += left;
        self.operand.clear();
        while left > 0 {
            let (start, chunk) = (self.operand.len(), left.min(1 << 16));
            self.operand.resize(start + chunk as usize, 0);
            self.source.read_exact(&mut self.operand[start..])?;
            left -= chunk;
        }
        Ok(())
    }

    fn text<const BYTES: usize>(&mut self) -> Result<Id, Fault> {
        self.read_operand::<BYTES>()?;
        Ok(self.values.add_text(&self.operand)?)
    }

    /// Patterns above `most` are negative numbers.
    fn number<const BYTES: usize>(&mut self, most: u64) -> Result<Id, Fault> {
        let number = self.unsigned::<BYTES>()?;
        Ok(if number <= most { self.values.add_number(number)? } else { Id::OTHER })
    }

    fn long<const BYTES: usize>(&mut self) -> Result<Id, Fault> {
        self.read_operand::<BYTES>()?;
        let (low, high) = self.operand.split_at(self.operand.len().min(8));
        let is_negative = self.operand.last().is_some_and(|&byte| byte >= 0x80);
        if is_negative || high.iter().any(|&byte| byte != 0) {
            return Ok(Id::OTHER);
        }
        let number = low.iter().rfold(0, |number, &byte| number << 8 | u64::from(byte));
        Ok(self.values.add_number(number)?)
    }

    fn remember<const BYTES: usize>(&mut self) -> Result<(), Fault> {
        let index = self.unsigned::<BYTES>()?;
        // Writers count upwards, so a leap would only be there to exhaust memory.
        if index > self.offset + 256 {
            return Err(PickleProblem::Damaged.into());
        }
        let index = index as usize;
        self.memo.resize(self.memo.len().max(index + 1), Id::OTHER);
        self.memo[index] = self.top()?;
        Ok(())
    }

    fn recall<const BYTES: usize>(&mut self) -> Result<Id, Fault> {
        let index = self.unsigned::<BYTES>()? as usize;
        Ok(*self.memo.get(index).ok_or(PickleProblem::Damaged)?)
    }

    fn top(&self) -> Result<Id, PickleProblem> {
        self.last(1).map(|index| self.stack[index])
    }

    /// Where the last `count` values start on the stack.
    fn last(&self, count: usize) -> Result<usize, PickleProblem> {
        self.stack.len().checked_sub(count).ok_or(PickleProblem::Damaged)
    }

    fn pop_mark(&mut self) -> Result<usize, PickleProblem> {
        self.marks.pop().filter(|&mark| mark <= self.stack.len()).ok_or(PickleProblem::Damaged)
    }

    /// Moves the stack's values from `first` on into the container below them.
    fn fill(&mut self, kind: Kind, first: usize) -> Result<(), PickleProblem> {
        let container = *self.stack[..first].last().ok_or(PickleProblem::Damaged)?;
        self.values.extend(container, kind, &self.stack[first..])?;
        self.stack.truncate(first);
        Ok(())
    }

    /// Moves the stack's values from `first` on into a new container.
    fn collect(&mut self, kind: Kind, first: usize) -> Result<Id, PickleProblem> {
        let container = self.values.add_container(kind)?;
        self.values.extend(container, kind, &self.stack[first..])?;
        self.stack.truncate(first);
        Ok(container)
    }
}
