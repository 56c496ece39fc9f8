//! Builds, loads and steers the test driver.

use std::ffi::{CStr, c_char};
use std::path::PathBuf;
use std::process::Command;
use std::sync::LazyLock;
use std::{fs, ptr, thread};

use kvtide_memory::backing::{CudaBacking, CudaDevice, Error, Reservation};
use libloading::Library;
use tempfile::TempDir;

use crate::Rig;

pub const DEVICE: i32 = 1;
pub const OUT_OF_MEMORY: i32 = 2;
pub const UNKNOWN: i32 = 999;

static DRIVER: LazyLock<Vec<u8>> = LazyLock::new(|| {
    let sources = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/backing/driver");
    let folder = scratch_folder();
    let library = folder.path().join("driver.so");
    let mut compiler = Command::new("cc");
    compiler.args([
        "-shared", "-fPIC", "-Wall", "-Wextra", "-I.", "driver.c", "-o",
    ]);
    let status = compiler.arg(&library).current_dir(sources).status();
    assert!(status.expect("the tests need a C compiler").success());
    fs::read(library).unwrap()
});

/// Creates a folder under `target`, since /tmp may not allow code to run.
fn scratch_folder() -> TempDir {
    TempDir::new_in(env!("CARGO_TARGET_TMPDIR")).unwrap()
}

/// A copy of the driver, with a state of its own. Dropping it checks that no rule was broken.
pub struct CudaRig {
    library: Library,
    path: PathBuf,
    _folder: TempDir,
}

/// Calls one of the driver's `test_` functions.
macro_rules! control {
    ($rig:expr, $name:ident($($argument:expr => $type:ty),*) -> $result:ty) => {{
        let name = stringify!($name).as_bytes();
        // SAFETY: the signatures are those in driver.c.
        let function = unsafe { $rig.library.get::<extern "C" fn($($type),*) -> $result>(name) };
        function.unwrap()($($argument),*)
    }};
}

impl CudaRig {
    pub fn new() -> Self {
        let _folder = scratch_folder();
        let path = _folder.path().join("driver.so");
        fs::write(&path, &*DRIVER).unwrap();
        // SAFETY: the test driver runs no code as it loads.
        let library = unsafe { Library::new(&path) }.unwrap();
        Self {
            library,
            path,
            _folder,
        }
    }

    pub fn open(&self, ordinal: i32) -> Result<CudaDevice, Error> {
        // SAFETY: the library implements the driver's API.
        unsafe { CudaDevice::open_with(self.path.as_os_str(), ordinal) }
    }

    pub fn reserve(&self, num_pages: usize) -> Result<Reservation, Error> {
        let device = self.open(DEVICE)?;
        CudaBacking::reserve(&device, num_pages * device.page_size()).map(Reservation::new)
    }

    pub fn fail(&self, num_successes: usize, count: usize, code: i32) {
        control!(self, test_fail(num_successes => usize, count => usize, code => i32) -> ());
    }

    pub fn recover(&self) {
        self.fail(0, 0, 0);
    }

    pub fn set_capacity(&self, num_bytes: usize) {
        control!(self, test_set_capacity(num_bytes => usize) -> ());
    }

    pub fn queue_kernel(&self, address: usize, length: usize) {
        control!(self, test_queue_kernel(address => usize, length => usize) -> ());
    }

    pub fn num_calls(&self) -> usize {
        control!(self, test_num_calls() -> usize)
    }

    pub fn context_depth(&self) -> usize {
        control!(self, test_context_depth() -> usize)
    }

    /// Counts the references to the context, the streams and the reserved address ranges.
    pub fn num_other_resources(&self) -> usize {
        control!(self, test_num_other_resources() -> usize)
    }

    fn touch(&self, address: usize, length: usize, byte: u8, out: *mut u8) -> bool {
        control!(
            self,
            test_touch(address => usize, length => usize, byte => u8, out => *mut u8) -> bool
        )
    }
}

impl Rig for CudaRig {
    fn with_pages(num_pages: usize) -> (Self, Reservation) {
        let rig = Self::new();
        let reservation = rig.reserve(num_pages).unwrap();
        (rig, reservation)
    }

    fn read(&self, address: usize, length: usize) -> Option<Vec<u8>> {
        let mut bytes = vec![0; length];
        self.touch(address, length, 0, bytes.as_mut_ptr())
            .then_some(bytes)
    }

    fn fill(&self, address: usize, length: usize, byte: u8) {
        assert!(self.touch(address, length, byte, ptr::null_mut()));
    }

    fn bytes_in_use(&self) -> usize {
        control!(self, test_bytes_in_use() -> usize)
    }
}

impl Drop for CudaRig {
    fn drop(&mut self) {
        let violation = control!(self, test_violation() -> *const c_char);
        if !violation.is_null() {
            // SAFETY: it is a string literal of the driver's.
            eprintln!("broken rule: {:?}", unsafe { CStr::from_ptr(violation) });
            assert!(thread::panicking(), "a rule of the driver's was broken");
        }
    }
}
