//! Python values as the core's arguments. A wrong type is a `TypeError`; a value out of range
//! is one of kvtide's errors.

use kvtide_core::{BlockHash, Chain, Error};
use pyo3::buffer::PyBuffer;
use pyo3::exceptions::{PyOverflowError, PyTypeError};
use pyo3::prelude::*;
use pyo3::types::{PyBytes, PyList, PySequence, PyString};

use crate::errors::{InvalidArgumentError, InvalidBlockError};
use crate::headroom::{out_of_memory, require_bytes};

/// A number of tokens or blocks.
pub struct Count(pub usize);

impl<'py> FromPyObject<'_, 'py> for Count {
    type Error = PyErr;

    #[inline]
    fn extract(value: Borrowed<'_, 'py, PyAny>) -> PyResult<Self> {
        let message = || format!("expected a count from 0 to {}, got {}", isize::MAX, *value);
        let out_of_range = || InvalidArgumentError::new_err(message());
        let count: isize = integer(&value, out_of_range)?;
        usize::try_from(count).map(Self).map_err(|_| out_of_range())
    }
}

/// Any iterable of block ids.
pub struct BlockIds(pub Vec<usize>);

impl<'py> FromPyObject<'_, 'py> for BlockIds {
    type Error = PyErr;

    fn extract(values: Borrowed<'_, 'py, PyAny>) -> PyResult<Self> {
        let out_of_range =
            |id: &_| InvalidBlockError::new_err(format!("block id {id} is out of range"));
        integers(&values, out_of_range).map(Self)
    }
}

/// Any iterable of token ids. An int32 buffer is copied whole, with no Python int for a token.
pub struct Tokens(pub Vec<i32>);

impl<'py> FromPyObject<'_, 'py> for Tokens {
    type Error = PyErr;

    fn extract(values: Borrowed<'_, 'py, PyAny>) -> PyResult<Self> {
        require_bytes(0)?;
        if let Ok(buffer) = PyBuffer::<i32>::get(&values)
            && buffer.dimensions() == 1
            && buffer.format() == c"i"
        {
            require_bytes(buffer.len_bytes())?;
            return buffer.to_vec(values.py()).map(Self);
        }
        let out_of_range = |id: &_| {
            InvalidArgumentError::new_err(format!("token id {id} does not fit in 32 bits"))
        };
        integers(&values, out_of_range).map(Self)
    }
}

/// A sequence of block hashes. A list is read in place, and only where the core looks.
pub struct Hashes<'py>(Bound<'py, PyList>);

impl<'py> FromPyObject<'_, 'py> for Hashes<'py> {
    type Error = PyErr;

    fn extract(values: Borrowed<'_, 'py, PyAny>) -> PyResult<Self> {
        if let Ok(list) = values.cast::<PyList>() {
            return Ok(Self(list.to_owned()));
        }
        if values.is_instance_of::<PyBytes>() || values.is_instance_of::<PyString>() {
            return Err(PyTypeError::new_err(
                "expected a sequence of hashes, not one hash",
            ));
        }
        values.cast::<PySequence>()?.to_list().map(Self)
    }
}

impl<'py> Hashes<'py> {
    pub fn py(&self) -> Python<'py> {
        self.0.py()
    }
}

impl Chain for Hashes<'_> {
    fn num_hashes(&self) -> usize {
        self.0.len()
    }

    fn hash_at(&self, index: usize) -> Result<BlockHash, Error> {
        let item = self.0.get_item(index).ok();
        let bytes = item.as_ref().and_then(|item| item.cast::<PyBytes>().ok());
        let message = || format!("item {index} is not {A_HASH}");
        (bytes.and_then(|it| padded(it.as_bytes())))
            .ok_or_else(|| Error::InvalidArgument(message()))
    }
}

/// One block hash.
pub struct Hash(pub BlockHash);

impl<'py> FromPyObject<'_, 'py> for Hash {
    type Error = PyErr;

    fn extract(value: Borrowed<'_, 'py, PyAny>) -> PyResult<Self> {
        let wrong_length = || InvalidArgumentError::new_err(format!("expected {A_HASH}"));
        let hash = padded(value.cast::<PyBytes>()?.as_bytes());
        hash.map(Self).ok_or_else(wrong_length)
    }
}

const A_HASH: &str = "a block hash, which is a bytes object of length 32 or 16";

/// vLLM's digests are SHA-256 or XXH3-128.
#[inline]
fn padded(digest: &[u8]) -> Option<BlockHash> {
    matches!(digest.len(), 16 | 32).then(|| {
        let mut hash = BlockHash::default();
        hash[..digest.len()].copy_from_slice(digest);
        hash
    })
}

fn integers<'py, T: FromPyObjectOwned<'py>>(
    values: &Bound<'py, PyAny>,
    out_of_range: impl Fn(&Bound<'py, PyAny>) -> PyErr,
) -> PyResult<Vec<T>> {
    let mut integers = Vec::new();
    for value in values.try_iter()? {
        let value = value?;
        integers.try_reserve(1).map_err(|_| out_of_memory())?;
        integers.push(integer(&value, || out_of_range(&value))?);
    }
    Ok(integers)
}

fn integer<'py, T: FromPyObjectOwned<'py>>(
    value: &Bound<'py, PyAny>,
    out_of_range: impl FnOnce() -> PyErr,
) -> PyResult<T> {
    value.extract::<T>().map_err(|error| match error.into() {
        error if error.is_instance_of::<PyOverflowError>(value.py()) => out_of_range(),
        error => error,
    })
}
