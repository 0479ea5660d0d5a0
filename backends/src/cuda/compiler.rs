//! NVRTC, which turns a kernel into machine code for one card, or into PTX.

use std::ffi::{CString, c_char, c_int, c_void};
use std::ptr::null_mut;
use std::sync::Mutex;

use libloading::Library;
use samebits_core::host::lock;
use samebits_core::{Error, Result, ensure};
use samebits_cuda::{Source, Target, Variant};

use super::Card;
use super::library::{self, functions};
use crate::cache::Cache;

/// The first that has FP8 `mma.sync`.
const OLDEST: [c_int; 2] = [12, 4];
/// As much as a main thread has.
const STACK_BYTES: usize = 8 << 20;

type Program = *mut c_void;
type Strings = *const *const c_char;

functions!(Nvrtc -> c_int {
    nvrtcVersion(*mut c_int, *mut c_int);
    nvrtcGetNumSupportedArchs(*mut c_int);
    nvrtcGetSupportedArchs(*mut c_int);
    nvrtcCreateProgram(*mut Program, *const c_char, *const c_char, c_int, Strings, Strings);
    nvrtcCompileProgram(Program, c_int, Strings);
    nvrtcDestroyProgram(*mut Program);
    nvrtcGetProgramLogSize(Program, *mut usize);
    nvrtcGetProgramLog(Program, *mut c_char);
    nvrtcGetPTXSize(Program, *mut usize);
    nvrtcGetPTX(Program, *mut c_char);
    nvrtcGetCUBINSize(Program, *mut usize);
    nvrtcGetCUBIN(Program, *mut c_char);
});

/// What the driver is given.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Image {
    /// Machine code, which every driver of the compiler's major version loads.
    Cubin,
    /// Text that ends in a zero byte, which the driver compiles if it is as new as the compiler.
    Ptx,
}

/// A loaded NVRTC.
pub struct Compiler {
    nvrtc: Nvrtc,
    version: [c_int; 2],
    /// NVRTC opens this by name, which finds it outside the loader's path only if it is loaded.
    _builtins: Option<Library>,
}

fn c_strings(texts: impl IntoIterator<Item = impl Into<Vec<u8>>>) -> Vec<CString> {
    texts.into_iter().map(|text| CString::new(text).unwrap_or_default()).collect()
}

fn pointers(strings: &[CString]) -> Vec<*const c_char> {
    strings.iter().map(|string| string.as_ptr()).collect()
}

/// NVRTC 12.4 leaves its thread in the C locale, and Python takes its encoding from that.
fn on_its_own_thread<T: Send>(work: impl FnOnce() -> T + Send) -> Result<T> {
    std::thread::scope(|scope| {
        let thread =
            std::thread::Builder::new().stack_size(STACK_BYTES).spawn_scoped(scope, work)?;
        Ok(thread.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic)))
    })
}

impl Compiler {
    /// The first NVRTC that knows `target`, and whose code a driver for this major version of CUDA runs.
    /// It stays loaded.
    pub fn find(driver_major: u32, target: Target) -> Result<&'static Self> {
        static FOUND: Mutex<Vec<&'static Compiler>> = Mutex::new(Vec::new());
        let mut found = lock(&FOUND);
        if let Some(compiler) = found.iter().find(|compiler| compiler.knows(target)) {
            return Ok(compiler);
        }
        let compiler = Box::leak(Box::new(Self::search(driver_major, target)?));
        found.push(compiler);
        Ok(compiler)
    }

    fn search(driver_major: u32, target: Target) -> Result<Self> {
        let name = |major| match cfg!(windows) {
            true => format!("nvrtc64_{major}0_0.dll"),
            false => format!("libnvrtc.so.{major}"),
        };
        let names: Vec<_> = library::majors(driver_major).map(name).collect();
        let mut problem =
            format!("NVRTC, which compiles the kernels, was not found ({})", names.join(" or "));
        for library in library::find(names, "cuda_nvrtc") {
            let Some(nvrtc) = Nvrtc::new(library) else { continue };
            let (mut major, mut minor) = (0, 0);
            // SAFETY: it writes two ints.
            unsafe { (nvrtc.nvrtcVersion)(&mut major, &mut minor) };
            if [major, minor] < OLDEST {
                problem = format!(
                    "NVRTC {major}.{minor} is too old; {}.{} or later is needed",
                    OLDEST[0], OLDEST[1]
                );
                continue;
            }
            let builtins = match cfg!(windows) {
                true => format!("nvrtc-builtins64_{major}{minor}.dll"),
                false => format!("libnvrtc-builtins.so.{major}.{minor}"),
            };
            let _builtins = library::open_beside(nvrtc.nvrtcVersion as *const c_void, &builtins);
            let compiler = Self { nvrtc, version: [major, minor], _builtins };
            if compiler.knows(target) {
                return Ok(compiler);
            }
            problem = format!(
                "NVRTC {major}.{minor} cannot compile for {target}, and a newer one is needed"
            );
        }
        Err(Error::Unavailable(format!(
            "{problem}; {}",
            library::advice("nvidia-cuda-nvrtc", driver_major)
        )))
    }

    pub(super) fn for_card(card: &Card) -> Result<&'static Self> {
        let target = card.target;
        ensure!(
            target >= Target::OLDEST,
            Unavailable,
            "this GPU is {target}, and the kernels need {} or later; the wgpu backend runs on older cards",
            Target::OLDEST
        );
        Self::find(card.driver_major, target)
    }

    fn knows(&self, target: Target) -> bool {
        let mut count = 0;
        // SAFETY: the first call writes one int, and the second as many as the first has said.
        unsafe {
            (self.nvrtc.nvrtcGetNumSupportedArchs)(&mut count);
            let mut targets = vec![0; count as usize];
            (self.nvrtc.nvrtcGetSupportedArchs)(targets.as_mut_ptr());
            targets.contains(&(target.0 as c_int))
        }
    }

    /// A kernel's code, from the cache on disk if it is there.
    pub fn compile(&self, variant: &Variant, target: Target, image: Image) -> Result<Vec<u8>> {
        let (source, [major, minor]) = (variant.source(), self.version);
        let level = if image == Image::Cubin { "sm" } else { "compute" };
        let architecture = format!("--gpu-architecture={level}_{}", target.architecture());
        let options: Vec<_> = Source::OPTIONS.into_iter().chain([&*architecture]).collect();

        let version = format!("{major}.{minor}");
        let files = source.headers.iter().flat_map(|&(name, text)| [name, text]);
        let inputs = [&*version, &source.text].into_iter().chain(options.clone()).chain(files);
        let kept = Cache::named_by(super::CACHE_VARIABLE).entry(variant.entry, inputs);
        if let Some(code) = kept.read() {
            return Ok(code);
        }
        let code = on_its_own_thread(|| self.run(&source, &options, image))?.map_err(|log| {
            Error::Device(format!("NVRTC {version} cannot compile {variant} for {target}:\n{log}"))
        })?;
        kept.write(&code);
        Ok(code)
    }

    /// The image, or else the compiler's log.
    fn run(&self, source: &Source, options: &[&str], image: Image) -> Result<Vec<u8>, String> {
        let nvrtc = &self.nvrtc;
        let (text, options) = (c_strings([&*source.text]), c_strings(options.iter().copied()));
        let names = c_strings(source.headers.iter().map(|header| header.0));
        let headers = c_strings(source.headers.iter().map(|header| header.1));
        let mut program = null_mut();
        // SAFETY: every string ends in a zero byte, each list is as long as its count, and all outlive
        // the calls. Each output goes to a buffer of the size that NVRTC has just named, and the
        // program is destroyed once, after its last use.
        unsafe {
            let status = (nvrtc.nvrtcCreateProgram)(
                &mut program,
                text[0].as_ptr(),
                c"kernel.cu".as_ptr(),
                headers.len() as c_int,
                pointers(&headers).as_ptr(),
                pointers(&names).as_ptr(),
            );
            if status != 0 {
                return Err(format!("nvrtcCreateProgram failed with status {status}"));
            }
            let status = (nvrtc.nvrtcCompileProgram)(
                program,
                options.len() as c_int,
                pointers(&options).as_ptr(),
            );
            let (measure, fetch) = match image {
                _ if status != 0 => (nvrtc.nvrtcGetProgramLogSize, nvrtc.nvrtcGetProgramLog),
                Image::Cubin => (nvrtc.nvrtcGetCUBINSize, nvrtc.nvrtcGetCUBIN),
                Image::Ptx => (nvrtc.nvrtcGetPTXSize, nvrtc.nvrtcGetPTX),
            };
            let mut size = 0;
            measure(program, &mut size);
            let mut output = vec![0u8; size];
            let is_fetched = size > 0 && fetch(program, output.as_mut_ptr().cast()) == 0;
            (nvrtc.nvrtcDestroyProgram)(&mut program);
            match (status, is_fetched) {
                (0, true) => Ok(output),
                (0, false) => Err("it gave no code".into()),
                _ => Err(format!(
                    "{} (status {status})",
                    String::from_utf8_lossy(&output).trim_end_matches(['\0', '\n'])
                )),
            }
        }
    }
}
