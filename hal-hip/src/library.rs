//! Finds and loads the HIP runtime.

use crate::api::Api;
use crate::api::types::{
    hipError_t, hipErrorContextIsDestroyed, hipErrorNoDevice, hipErrorNotReady,
};
use crate::compiler::Compiler;
use crate::pip;
use crate::version::Version;
use libloading::Library;
use pagequilt::hal::{self, DriverError, ErrorKind};
use pagequilt_hal_support::{OpenError, load_first, status};
use std::mem::ManuallyDrop;
use std::path::{Path, PathBuf};
use std::sync::{Arc, OnceLock};

/// The unversioned name comes only with ROCm's development packages.
const SUFFIXES: [&str; 3] = ["so.7", "so.6", "so"];

/// A library that is never unloaded: HIP starts threads, and our tables point into it.
pub(crate) struct Loaded {
    library: ManuallyDrop<Library>,
    path: PathBuf,
}

impl Loaded {
    /// # Safety
    ///
    /// The library's initialisers are sound to run.
    pub(crate) unsafe fn open(path: &Path) -> Result<Self, OpenError> {
        // SAFETY: the caller vouches for the library.
        match unsafe { Library::new(path) } {
            Ok(library) => Ok(Self { library: ManuallyDrop::new(library), path: path.into() }),
            Err(error) => Err(OpenError::no_library(path.to_string_lossy(), &error)),
        }
    }

    /// Loads one of ROCm's libraries. A file that is there and does not load is an error: the
    /// user should hear of that, and not silently get another installation.
    pub(crate) fn find(stem: &str) -> Result<Self, OpenError> {
        let names = SUFFIXES.map(|suffix| format!("{stem}.{suffix}"));
        let under = |root: &Path| {
            names.iter().map(|name| root.join("lib").join(name)).find(|path| path.exists())
        };
        // SAFETY: a library of this name, where ROCm keeps it, is ROCm's.
        let open = |path: &Path| unsafe { Self::open(path) };

        // PyTorch brings its own ROCm, and a second runtime would not know its streams.
        if let Some(library) = names.iter().find_map(|name| Self::already_loaded(name.as_ref())) {
            return Ok(library);
        }
        let rocm_path = std::env::var_os("ROCM_PATH").filter(|root| !root.is_empty());
        if let Some(path) = rocm_path.and_then(|root| under(root.as_ref())) {
            return open(&path);
        }
        let on_library_path = names.each_ref().map(String::as_str);
        load_first(&on_library_path, |name| open(name.as_ref())).or_else(|error| {
            let mut roots = std::iter::once("/opt/rocm".into()).chain(pip::roots());
            roots.find_map(|root| under(&root)).map_or(Err(error), |path| open(&path))
        })
    }

    #[cfg(target_os = "linux")]
    fn already_loaded(name: &Path) -> Option<Self> {
        use libloading::os::unix;
        // SAFETY: with this flag nothing is loaded, so no initialiser runs.
        let library =
            unsafe { unix::Library::open(Some(name), unix::RTLD_LAZY | libc::RTLD_NOLOAD) };
        Some(Self { library: ManuallyDrop::new(library.ok()?.into()), path: name.into() })
    }

    #[cfg(not(target_os = "linux"))]
    fn already_loaded(_: &Path) -> Option<Self> {
        None
    }

    /// # Safety
    ///
    /// `F` is the type of a pointer to the function.
    pub(crate) unsafe fn function<F: Copy>(&self, symbol: &'static str) -> Result<F, OpenError> {
        // SAFETY: the caller vouches for the type, and the library stays loaded.
        let found = unsafe { self.library.get::<F>(symbol) };
        found.map(|function| *function).map_err(|_| OpenError::MissingSymbol {
            library: self.path.display().to_string(),
            symbol,
        })
    }
}

/// Calls a HIP function and classifies its result.
macro_rules! hip {
    ($runtime:expr, $function:ident($($argument:expr),* $(,)?)) => {
        $runtime.check(stringify!($function), ($runtime.api.$function)($($argument),*))
    };
}
pub(crate) use hip;

/// A HIP runtime of a supported version, with every function that is needed.
pub(crate) struct Runtime {
    pub(crate) api: Api,
    pub(crate) version: Version,
    pub(crate) compiler: Option<Compiler>,
}

impl Runtime {
    /// The process's runtime.
    pub(crate) fn shared() -> Result<Arc<Self>, OpenError> {
        static SHARED: OnceLock<Result<Arc<Runtime>, OpenError>> = OnceLock::new();
        SHARED.get_or_init(Self::system).clone()
    }

    #[cfg(feature = "link")]
    fn system() -> Result<Arc<Self>, OpenError> {
        Self::new(Api::linked(), Compiler::find(None))
    }

    #[cfg(not(feature = "link"))]
    fn system() -> Result<Arc<Self>, OpenError> {
        // SAFETY: this is ROCm's library.
        unsafe { Self::from_library(&Loaded::find("libamdhip64")?) }
    }

    /// # Safety
    ///
    /// The library implements HIP, with AMD's layouts.
    pub(crate) unsafe fn from_library(library: &Loaded) -> Result<Arc<Self>, OpenError> {
        // SAFETY: the caller vouches for the library.
        Self::new(unsafe { Api::load(library) }?, Compiler::find(Some(library)))
    }

    fn new(api: Api, compiler: Option<Compiler>) -> Result<Arc<Self>, OpenError> {
        let mut number = 0;
        // SAFETY: HIP writes one integer.
        let code = unsafe { (api.hipRuntimeGetVersion)(&mut number) };
        status("hipRuntimeGetVersion", code.cast_signed())?;
        let version = Version(number.try_into().unwrap_or(0));
        if version < Version::OLDEST {
            let (found, needed) = (version.major_minor(), Version::OLDEST.major_minor());
            return Err(OpenError::TooOld { vendor: "HIP", found, needed });
        }
        Ok(Arc::new(Self { api, version, compiler }))
    }

    /// HIP keeps a failure in the thread's last-error slot, where the program's next check of a
    /// launch would take it for its own. So the slot is cleared.
    #[inline]
    pub(crate) fn check(&self, call: &'static str, code: hipError_t) -> hal::Result<()> {
        if code != 0 && (code != hipErrorNotReady || self.version.remembers_not_ready()) {
            // SAFETY: the call takes no argument.
            unsafe { (self.api.hipGetLastError)() };
        }
        // ROCm's answer to a stream that is gone; in CUDA this code is sticky.
        if code == hipErrorContextIsDestroyed {
            return Err(DriverError::new(ErrorKind::InvalidArgument, call, code.cast_signed()));
        }
        status(call, code.cast_signed())
    }

    /// The same for all values that have loaded one library, which is never unloaded.
    pub(crate) fn identity(&self) -> usize {
        self.api.hipGetDevice as usize
    }

    pub(crate) fn device_count(&self) -> hal::Result<usize> {
        let mut count = 0;
        // SAFETY: HIP writes one integer.
        match unsafe { hip!(self, hipGetDeviceCount(&mut count)) } {
            Ok(()) => Ok(count.try_into().unwrap_or(0)),
            Err(error) if error.code() == hipErrorNoDevice.cast_signed() => Ok(0),
            Err(error) => Err(error),
        }
    }
}
