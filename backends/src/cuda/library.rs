//! Finds NVIDIA's libraries in a toolkit or in a pip wheel. cudarc looks on the loader's path alone,
//! and cannot be told which version the driver runs.

use std::env;
use std::ffi::c_void;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};
use std::sync::OnceLock;

use libloading::Library;

/// Names the one folder to look in.
const FOLDER_VARIABLE: &str = "SAMEBITS_CUDA_LIBRARIES";

/// The major versions that a driver can run, newest first.
pub(super) fn majors(driver_major: u32) -> impl Iterator<Item = u32> + Clone {
    [13, 12].into_iter().filter(move |&major| major <= driver_major)
}

fn variable(name: &str) -> Option<PathBuf> {
    env::var_os(name).filter(|value| !value.is_empty()).map(PathBuf::from)
}

/// The folders from which the user's Python imports.
static PYTHON_PATH: OnceLock<Vec<PathBuf>> = OnceLock::new();

/// Names those folders, for a process that is Python itself.
pub fn set_python_path(folders: Vec<PathBuf>) {
    PYTHON_PATH.get_or_init(|| folders);
}

fn ask_python() -> Vec<PathBuf> {
    let ask = |python| {
        let script = "import sys; print(*sys.path, sep='\\n')";
        let output =
            Command::new(python).args(["-c", script]).stdin(Stdio::null()).output().ok()?;
        output.status.success().then(|| String::from_utf8_lossy(&output.stdout).into_owned())
    };
    let lines = ["python3", "python"].into_iter().find_map(ask).unwrap_or_default();
    lines.lines().map(PathBuf::from).collect()
}

/// Where to look, in order. The empty path is the loader's own search.
fn folders(wheel: &str) -> impl Iterator<Item = PathBuf> {
    let toolkits = ["CUDA_HOME", "CUDA_PATH", "CONDA_PREFIX"].into_iter().filter_map(variable);
    let usual =
        ["/usr/local/cuda", "/opt/cuda"].into_iter().filter(|_| cfg!(unix)).map(PathBuf::from);
    // Python is started only if nothing before it has the library.
    let wheels = std::iter::once_with(|| PYTHON_PATH.get_or_init(ask_python))
        .flatten()
        // The working directory must not decide what code is loaded.
        .filter(|folder| folder.is_absolute())
        .flat_map(move |site| ["cu13", wheel].map(|package| site.join("nvidia").join(package)));
    let inner: &[&str] =
        if cfg!(windows) { &["bin", "bin/x64", "bin/x86_64"] } else { &["lib64", "lib"] };
    let roots = toolkits.chain(usual).chain(wheels);
    [PathBuf::new()]
        .into_iter()
        .chain(roots.flat_map(move |root| inner.iter().map(move |name| root.join(name))))
}

fn open(path: &Path) -> Option<Library> {
    // SAFETY: these are NVIDIA's libraries, whose initialisers ask nothing of us.
    unsafe { Library::new(path) }.ok()
}

/// Opens a neighbour of the library that holds `function`. Only the loader knows that folder: a bare
/// name finds a library that is loaded already, as PyTorch's are, wherever it came from.
#[cfg(unix)]
pub(super) fn open_beside(function: *const c_void, name: &str) -> Option<Library> {
    use std::ffi::{CStr, OsStr};
    use std::os::unix::ffi::OsStrExt;

    let mut found = std::mem::MaybeUninit::uninit();
    // SAFETY: on success it fills the struct, whose file name lives as long as that library.
    let file = unsafe {
        (libc::dladdr(function, found.as_mut_ptr()) != 0)
            .then(|| CStr::from_ptr(found.assume_init().dli_fname))?
    };
    open(&Path::new(OsStr::from_bytes(file.to_bytes())).with_file_name(name))
}

/// On Windows, PyTorch loads the neighbours too, so the usual search finds them.
#[cfg(not(unix))]
pub(super) fn open_beside(_function: *const c_void, name: &str) -> Option<Library> {
    find(vec![name.into()], "cuda_nvrtc").next()
}

/// Each library of one of these `names` that loads. `wheel` is its CUDA 12 package.
pub(super) fn find(names: Vec<String>, wheel: &'static str) -> impl Iterator<Item = Library> {
    let named = variable(FOLDER_VARIABLE);
    let searched = named.is_none().then(|| folders(wheel));
    named.into_iter().chain(searched.into_iter().flatten()).flat_map(move |folder| {
        names.clone().into_iter().filter_map(move |name| open(&folder.join(name)))
    })
}

/// Says where [`find`] looked, and how to make it succeed.
pub(super) fn advice(package: &str, driver_major: u32) -> String {
    let package = if driver_major > 12 { package.into() } else { format!("{package}-cu12") };
    match variable(FOLDER_VARIABLE) {
        Some(folder) => {
            format!("{FOLDER_VARIABLE} is {}, and no other folder is searched", folder.display())
        }
        None => format!(
            "run `pip install {package}`, or install a CUDA toolkit, or name the library's folder in \
             {FOLDER_VARIABLE}"
        ),
    }
}

/// Declares a struct with the named functions of a library, which it keeps loaded.
macro_rules! functions {
    ($table:ident -> $status:ty { $($name:ident($($argument:ty),*);)+ }) => {
        #[allow(non_snake_case, reason = "the library's own names")]
        struct $table {
            $($name: unsafe extern "C" fn($($argument),*) -> $status,)+
            _library: libloading::Library,
        }

        impl $table {
            fn new(library: libloading::Library) -> Option<Self> {
                Some(Self {
                    // SAFETY: the signatures are those of the library's header.
                    $($name: *unsafe { library.get(stringify!($name)) }.ok()?,)+
                    _library: library,
                })
            }
        }
    };
}
pub(super) use functions;
