//! The few calls of the PMIx client library that start a job. All of them block.
//!
//! The structures are those of the PMIx standard's ABI, which every `libpmix.so.2` since version 3 has.

use std::ffi::{CStr, OsStr, c_char, c_int, c_void};
use std::mem::ManuallyDrop;
use std::ptr::{null, null_mut};

use ferrofab_core::{Error, ErrorKind, Result};

const RANK_WILDCARD: u32 = u32::MAX - 1;
const SCOPE_GLOBAL: u8 = 3;
const TYPE_BOOL: u16 = 1;
const TYPE_STRING: u16 = 3;
const TYPE_UINT32: u16 = 14;

/// `pmix_proc_t`
#[repr(C)]
#[derive(Clone, Copy)]
struct Process {
    namespace: [u8; 256],
    rank: u32,
}

/// `pmix_value_t`
#[repr(C)]
struct Value {
    kind: u16,
    data: Data,
}

#[repr(C)]
union Data {
    flag: bool,
    string: *const c_char,
    uint32: u32,
    largest: [usize; 3],
}

/// `pmix_info_t`
#[repr(C)]
struct Info {
    key: [u8; 512],
    flags: u32,
    value: Value,
}

/// What a look-up finds.
enum Found {
    Text(String),
    Number(u32),
    Other,
}

/// A PMIx library. It is never unloaded, since it starts a thread.
#[derive(Clone, Copy)]
pub struct PmixLibrary {
    init: unsafe extern "C" fn(*mut Process, *mut Info, usize) -> c_int,
    finalize: unsafe extern "C" fn(*const Info, usize) -> c_int,
    put: unsafe extern "C" fn(u8, *const c_char, *mut Value) -> c_int,
    commit: unsafe extern "C" fn() -> c_int,
    fence: unsafe extern "C" fn(*const Process, usize, *const Info, usize) -> c_int,
    get: unsafe extern "C" fn(*const Process, *const c_char, *const Info, usize, *mut *mut Value) -> c_int,
    error_string: unsafe extern "C" fn(c_int) -> *const c_char,
}

impl PmixLibrary {
    /// Loads the library of this name or path, or says why not.
    pub fn load(path: &OsStr) -> Result<Self, String> {
        // SAFETY: the file is libpmix, which is trusted as a linked library is, and these are its signatures.
        let link = || unsafe {
            let file = ManuallyDrop::new(libloading::Library::new(path)?);
            Ok(Self {
                init: *file.get(b"PMIx_Init")?,
                finalize: *file.get(b"PMIx_Finalize")?,
                put: *file.get(b"PMIx_Put")?,
                commit: *file.get(b"PMIx_Commit")?,
                fence: *file.get(b"PMIx_Fence")?,
                get: *file.get(b"PMIx_Get")?,
                error_string: *file.get(b"PMIx_Error_string")?,
            })
        };
        link().map_err(|error: libloading::Error| error.to_string())
    }

    /// Connects to the launcher that the environment names.
    pub fn init(self) -> Result<PmixClient> {
        let mut own = Process { namespace: [0; 256], rank: 0 };
        // SAFETY: it fills `own`, and has no directives to read.
        self.check("PMIx_Init", unsafe { (self.init)(&raw mut own, null_mut(), 0) })?;
        Ok(PmixClient { library: self, own })
    }

    fn check(&self, call: &str, status: c_int) -> Result<()> {
        if status == 0 {
            return Ok(());
        }
        // SAFETY: it gives a static string for any number.
        let name = unsafe { CStr::from_ptr((self.error_string)(status)) }.to_string_lossy();
        Err(Error::new(ErrorKind::Unreachable, format!("{call} failed with {name} ({status})")))
    }
}

/// A connection to the launcher. The library's calls suit any thread, and fail after `finalize`.
#[derive(Clone, Copy)]
pub struct PmixClient {
    library: PmixLibrary,
    own: Process,
}

impl PmixClient {
    /// This process's rank.
    pub fn rank(&self) -> u32 {
        self.own.rank
    }

    /// The number of ranks.
    pub fn size(&self) -> Result<u32> {
        match self.find(RANK_WILDCARD, c"pmix.job.size")? {
            Found::Number(size) => Ok(size),
            _ => Err(Error::new(ErrorKind::Protocol, "the launcher's job size is not a number")),
        }
    }

    /// Other ranks can get it after the next fence.
    pub fn put(&self, name: &CStr, text: &CStr) -> Result<()> {
        let mut value = Value { kind: TYPE_STRING, data: Data { largest: [0; 3] } };
        value.data.string = text.as_ptr();
        // SAFETY: it only copies the name and the value, which outlive the call.
        let status = unsafe { (self.library.put)(SCOPE_GLOBAL, name.as_ptr(), &raw mut value) };
        self.library.check("PMIx_Put", status)?;
        // SAFETY: it takes no arguments.
        self.library.check("PMIx_Commit", unsafe { (self.library.commit)() })
    }

    /// Waits for every rank, and brings what they have put to this host.
    pub fn fence(&self) -> Result<()> {
        const COLLECT: &[u8] = b"pmix.collect";
        let value = Value { kind: TYPE_BOOL, data: Data { largest: [0; 3] } };
        let mut collect = Info { key: [0; 512], flags: 0, value };
        collect.key[..COLLECT.len()].copy_from_slice(COLLECT);
        collect.value.data.flag = true;
        let all = Process { rank: RANK_WILDCARD, ..self.own };
        // SAFETY: each pointer is to one element, which outlives the call.
        let status = unsafe { (self.library.fence)(&raw const all, 1, &raw const collect, 1) };
        self.library.check("PMIx_Fence", status)
    }

    /// What `rank` has put.
    pub fn get(&self, rank: u32, name: &CStr) -> Result<String> {
        match self.find(rank, name)? {
            Found::Text(text) => Ok(text),
            _ => Err(Error::new(ErrorKind::Protocol, format!("rank {rank}'s {name:?} is not text"))),
        }
    }

    fn find(&self, rank: u32, name: &CStr) -> Result<Found> {
        let process = Process { rank, ..self.own };
        let mut value = null_mut();
        // SAFETY: the arguments outlive the call.
        let status =
            unsafe { (self.library.get)(&raw const process, name.as_ptr(), null(), 0, &raw mut value) };
        self.library.check("PMIx_Get", status)?;
        // SAFETY: the value is ours, from `malloc` as its string is, and its kind says which field is set.
        unsafe {
            let found = match value.as_ref() {
                Some(Value { kind: TYPE_UINT32, data }) => Found::Number(data.uint32),
                Some(Value { kind: TYPE_STRING, data }) if !data.string.is_null() => {
                    let text = CStr::from_ptr(data.string).to_string_lossy().into_owned();
                    libc::free(data.string as *mut c_void);
                    Found::Text(text)
                }
                _ => Found::Other,
            };
            libc::free(value.cast());
            Ok(found)
        }
    }

    /// Tells the launcher that this rank has ended in good order.
    pub fn finalize(&self) -> Result<()> {
        // SAFETY: it has no directives to read.
        self.library.check("PMIx_Finalize", unsafe { (self.library.finalize)(null(), 0) })
    }
}
