//! The driver's entry points and structures, as `cuda.h` declares them.
//!
//! They are looked up at run time, so that kvtide builds and imports where there is no CUDA.

use std::ffi::{CStr, OsStr, c_char, c_int, c_uint, c_void};
use std::{mem, ptr};

use libloading::Library;

use crate::backing::error::Error;

pub type Address = u64;
pub type Handle = u64;

/// A `CUcontext` or `CUstream`: a pointer that only the driver follows, from any thread.
#[derive(Clone, Copy, Default)]
#[repr(transparent)]
pub struct Opaque(usize);

pub const ATTRIBUTE_VIRTUAL_MEMORY_SUPPORTED: c_int = 102;
pub const GRANULARITY_MINIMUM: c_int = 0;
pub const STREAM_NON_BLOCKING: c_uint = 1;
const SUCCESS: c_int = 0;
const ERROR_OUT_OF_MEMORY: c_int = 2;
const ALLOCATION_PINNED: c_int = 1;
const LOCATION_DEVICE: c_int = 1;
const ACCESS_READ_WRITE: c_int = 3;

/// `CUmemAllocationProp`.
#[repr(C)]
pub struct Properties {
    kind: c_int,
    shareable_as: c_int,
    location: [c_int; 2],
    windows_metadata: *mut c_void,
    flags: [u8; 8],
}

impl Properties {
    pub fn private_to(device: c_int) -> Self {
        Self {
            kind: ALLOCATION_PINNED,
            shareable_as: 0,
            location: [LOCATION_DEVICE, device],
            windows_metadata: ptr::null_mut(),
            flags: [0; 8],
        }
    }
}

/// `CUmemAccessDesc`.
#[repr(C)]
pub struct Access {
    location: [c_int; 2],
    flags: c_int,
}

impl Access {
    pub fn read_write(device: c_int) -> Self {
        Self {
            location: [LOCATION_DEVICE, device],
            flags: ACCESS_READ_WRITE,
        }
    }
}

/// Declares, for each entry point, a field that holds it and a method that checks its result.
macro_rules! entry_points {
    ($($method:ident = $symbol:ident($($argument:ident: $type:ty),*);)*) => {
        #[derive(Clone)]
        pub struct Driver {
            error_name: unsafe extern "C" fn(c_int, &mut *const c_char) -> c_int,
            $($method: unsafe extern "C" fn($($type),*) -> c_int,)*
        }

        impl Driver {
            /// # Safety
            /// The library must be a CUDA driver.
            pub unsafe fn load(path: &OsStr) -> Result<Self, libloading::Error> {
                // SAFETY: the signatures are the driver's, and the library stays loaded.
                unsafe {
                    let library = Library::new(path)?;
                    let driver = Self {
                        error_name: *library.get(b"cuGetErrorName")?,
                        $($method: *library.get(stringify!($symbol).as_bytes())?,)*
                    };
                    // The driver starts threads, so it can never be unloaded.
                    mem::forget(library);
                    Ok(driver)
                }
            }

            $(pub unsafe fn $method(&self, $($argument: $type),*) -> Result<(), Error> {
                // SAFETY: the caller keeps the rules of this entry point.
                self.check(stringify!($symbol), unsafe { (self.$method)($($argument),*) })
            })*
        }
    };
}

entry_points! {
    init = cuInit(flags: c_uint);
    device = cuDeviceGet(device: &mut c_int, ordinal: c_int);
    attribute = cuDeviceGetAttribute(value: &mut c_int, attribute: c_int, device: c_int);
    retain_context = cuDevicePrimaryCtxRetain(context: &mut Opaque, device: c_int);
    release_context = cuDevicePrimaryCtxRelease_v2(device: c_int);
    push_context = cuCtxPushCurrent_v2(context: Opaque);
    pop_context = cuCtxPopCurrent_v2(context: &mut Opaque);
    wait_for_context = cuCtxSynchronize();
    create_stream = cuStreamCreate(stream: &mut Opaque, flags: c_uint);
    destroy_stream = cuStreamDestroy_v2(stream: Opaque);
    wait_for_stream = cuStreamSynchronize(stream: Opaque);
    granularity = cuMemGetAllocationGranularity(size: &mut usize, of: &Properties, kind: c_int);
    reserve = cuMemAddressReserve(
        start: &mut Address, size: usize, alignment: usize, hint: Address, flags: u64
    );
    free_addresses = cuMemAddressFree(start: Address, size: usize);
    create = cuMemCreate(handle: &mut Handle, size: usize, properties: &Properties, flags: u64);
    release = cuMemRelease(handle: Handle);
    map = cuMemMap(start: Address, size: usize, offset: usize, handle: Handle, flags: u64);
    unmap = cuMemUnmap(start: Address, size: usize);
    set_access = cuMemSetAccess(start: Address, size: usize, access: &Access, count: usize);
    queue_fill = cuMemsetD8Async(start: Address, byte: u8, size: usize, stream: Opaque);
}

impl Driver {
    fn check(&self, call: &'static str, code: c_int) -> Result<(), Error> {
        match code {
            SUCCESS => Ok(()),
            ERROR_OUT_OF_MEMORY => Err(Error::OutOfMemory { call }),
            _ => {
                let name = self.name_of(code).to_string_lossy().into_owned();
                Err(Error::Driver { call, code, name })
            }
        }
    }

    fn name_of(&self, code: c_int) -> &CStr {
        let mut name = ptr::null();
        // SAFETY: the driver answers with a static C string, or with null.
        unsafe {
            (self.error_name)(code, &mut name);
            if name.is_null() {
                c"an unknown error"
            } else {
                CStr::from_ptr(name)
            }
        }
    }
}
