//! Compiles the probe and signal kernels with hiprtc, which comes with the HIP runtime.

use crate::library::Loaded;
use pagequilt::hal::{DriverError, ErrorKind, Result};
use std::ffi::{c_char, c_int, c_void};
use std::ptr::{null, null_mut};

const SOURCE: &str = concat!(include_str!("kernels.hip"), "\0");

type Program = *mut c_void;
type Strings = *const *const c_char;

/// hip-sys has no bindings for these, so they are loaded under the `link` feature too.
pub(crate) struct Compiler {
    create: unsafe extern "C" fn(
        *mut Program,
        *const c_char,
        *const c_char,
        c_int,
        Strings,
        Strings,
    ) -> c_int,
    compile: unsafe extern "C" fn(Program, c_int, Strings) -> c_int,
    code_size: unsafe extern "C" fn(Program, *mut usize) -> c_int,
    code: unsafe extern "C" fn(Program, *mut c_char) -> c_int,
    destroy: unsafe extern "C" fn(*mut Program) -> c_int,
}

impl Compiler {
    /// ROCm 6's runtime has the functions itself; later they are only in a library of their own.
    pub(crate) fn find(runtime: Option<&Loaded>) -> Option<Self> {
        runtime.and_then(Self::load).or_else(|| Self::load(&Loaded::find("libhiprtc").ok()?))
    }

    fn load(library: &Loaded) -> Option<Self> {
        // SAFETY: the fields' types are the signatures in hiprtc.h.
        unsafe {
            Some(Self {
                create: library.function("hiprtcCreateProgram").ok()?,
                compile: library.function("hiprtcCompileProgram").ok()?,
                code_size: library.function("hiprtcGetCodeSize").ok()?,
                code: library.function("hiprtcGetCode").ok()?,
                destroy: library.function("hiprtcDestroyProgram").ok()?,
            })
        }
    }

    /// Gives a module's image, for the current device unless an option names another.
    pub(crate) fn compile(&self, clock_kilohertz: u32, options: &[&str]) -> Result<Vec<u8>> {
        let clock = format!("-DCLOCK_KILOHERTZ={clock_kilohertz}ull");
        let options: Vec<_> =
            options.iter().chain([&&*clock]).map(|it| format!("{it}\0")).collect();
        let options: Vec<_> = options.iter().map(|option| option.as_ptr().cast()).collect();
        let (source, name, mut program) = (SOURCE.as_ptr().cast(), c"pagequilt.hip", null_mut());
        // SAFETY: the strings are terminated and outlive the program, which is destroyed once. The
        // image has the size that hiprtc asked for.
        unsafe {
            let created = (self.create)(&mut program, source, name.as_ptr(), 0, null(), null());
            check("hiprtcCreateProgram", created)?;
            let compiled = (self.compile)(program, options.len() as c_int, options.as_ptr());
            let image = check("hiprtcCompileProgram", compiled).and_then(|()| {
                let mut bytes = 0;
                check("hiprtcGetCodeSize", (self.code_size)(program, &mut bytes))?;
                let mut image = vec![0u8; bytes];
                check("hiprtcGetCode", (self.code)(program, image.as_mut_ptr().cast()))?;
                Ok(image)
            });
            (self.destroy)(&mut program);
            image
        }
    }
}

/// hiprtc has codes of its own, none of which concerns the device.
fn check(call: &'static str, code: c_int) -> Result<()> {
    if code == 0 { Ok(()) } else { Err(DriverError::new(ErrorKind::Other, call, code)) }
}

#[cfg(test)]
mod tests {
    use super::*;
    use pagequilt_hal_support::KERNEL_NAMES;

    #[test]
    #[ignore = "needs ROCm: .ci/steps/hip-rocm.sh"]
    fn the_kernels_compile_for_amd_gpus() {
        let compiler = Compiler::find(None).expect("libhiprtc");
        for gpu in ["gfx90a", "gfx942", "gfx1030", "gfx1100", "gfx1201"] {
            let image = compiler.compile(100_000, &[&format!("--offload-arch={gpu}")]).expect(gpu);
            for name in KERNEL_NAMES.map(|name| name.to_bytes_with_nul()) {
                assert!(image.windows(name.len()).any(|window| window == name), "{gpu}");
            }
        }
    }
}
