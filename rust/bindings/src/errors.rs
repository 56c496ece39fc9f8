//! The core's errors as the exceptions of `kvtide._errors`.

use kvtide_core::Error;
use pyo3::{PyErr, PyResult, import_exception};

import_exception!(kvtide._errors, BlocksInUseError);
import_exception!(kvtide._errors, IntegrityError);
import_exception!(kvtide._errors, InvalidArgumentError);
import_exception!(kvtide._errors, InvalidBlockError);
import_exception!(kvtide._errors, OutOfBlocksError);
import_exception!(kvtide._errors, PrefixNotCachedError);
import_exception!(kvtide._errors, UnknownRequestError);

#[cold]
pub fn exception(error: Error) -> PyErr {
    let message = error.to_string();
    match error {
        Error::InvalidArgument(_) => InvalidArgumentError::new_err(message),
        Error::UnknownRequest(_) => UnknownRequestError::new_err(message),
        Error::BlockOutOfRange { .. } => InvalidBlockError::new_err(message),
        Error::OutOfBlocks { .. } | Error::AwaitsCopies { .. } => {
            OutOfBlocksError::new_err(message)
        }
        Error::PrefixNotCached { .. } | Error::NotYetWritten => {
            PrefixNotCachedError::new_err(message)
        }
        Error::BlocksInUse(_) | Error::BlockShared(_) => BlocksInUseError::new_err(message),
        Error::Corrupt(_) => IntegrityError::new_err(message),
    }
}

pub trait OrRaise<T> {
    fn or_raise(self) -> PyResult<T>;
}

impl<T> OrRaise<T> for Result<T, Error> {
    fn or_raise(self) -> PyResult<T> {
        self.map_err(exception)
    }
}
