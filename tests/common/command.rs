//! Runs the `samebits` command in a folder of its own. Files are made and read with the safetensors crate.

use std::collections::HashMap;
use std::path::PathBuf;
use std::process::Command;

use safetensors::tensor::TensorView;
use safetensors::{Dtype, SafeTensors};
use serde_json::Value;
use tempfile::TempDir;

pub struct Ran {
    pub status: i32,
    pub out: String,
    pub err: String,
}

impl Ran {
    #[track_caller]
    pub fn assert_refused(&self, parts: &[&str]) {
        assert_eq!(self.status, 2, "{}{}", self.out, self.err);
        assert!(
            parts.iter().all(|part| self.err.contains(part)) && !self.err.contains("panicked"),
            "{}",
            self.err
        );
    }

    #[track_caller]
    pub fn json(&self) -> Value {
        assert_eq!(self.status, 0, "{}{}", self.out, self.err);
        serde_json::from_str(&self.out).unwrap()
    }
}

pub struct Folder(TempDir);

pub type Stored<'a> = (&'a str, Dtype, &'a [usize], &'a [u8]);

/// A script's background job ignores Ctrl-C, and so would every command that it starts. A handler is not
/// inherited, so one that does nothing takes the place of ignoring.
#[cfg(unix)]
fn let_commands_hear_signals() {
    extern "C" fn do_nothing(_: libc::c_int) {}
    for signal in [libc::SIGHUP, libc::SIGINT, libc::SIGTERM] {
        // SAFETY: zeros are a valid `sigaction`, the first call only fills it, and the handler touches nothing.
        unsafe {
            let mut action: libc::sigaction = std::mem::zeroed();
            libc::sigaction(signal, std::ptr::null(), &mut action);
            if action.sa_sigaction == libc::SIG_IGN {
                libc::signal(signal, do_nothing as *const () as libc::sighandler_t);
            }
        }
    }
}

impl Folder {
    pub fn new() -> Self {
        #[cfg(unix)]
        let_commands_hear_signals();
        Self(TempDir::new().unwrap())
    }

    pub fn path(&self, name: &str) -> PathBuf {
        self.0.path().join(name)
    }

    pub fn run_with(&self, environment: &[(&str, &str)], arguments: &str) -> Ran {
        let mut command = Command::new(env!("CARGO_BIN_EXE_samebits"));
        command.env_remove("SAMEBITS_BACKEND").env_remove("SAMEBITS_WGSL");
        self.finish(command.envs(environment.iter().copied()).args(arguments.split(' ')))
    }

    pub fn finish(&self, command: &mut Command) -> Ran {
        let output = command.current_dir(self.0.path()).output().unwrap();
        let text = |bytes| String::from_utf8(bytes).unwrap();
        Ran {
            status: output.status.code().unwrap(),
            out: text(output.stdout),
            err: text(output.stderr),
        }
    }

    pub fn run(&self, arguments: &str) -> Ran {
        self.run_with(&[], arguments)
    }

    /// Runs a line of `sh`, in which `samebits` is the command.
    pub fn shell(&self, script: &str) -> Ran {
        let script = format!("samebits() {{ \"$0\" \"$@\"; }}; {script}");
        let mut command = Command::new("sh");
        command.env_remove("SAMEBITS_BACKEND").env_remove("SAMEBITS_WGSL");
        self.finish(command.args(["-c", &script, env!("CARGO_BIN_EXE_samebits")]))
    }

    pub fn read(&self, name: &str) -> Vec<u8> {
        std::fs::read(self.path(name)).unwrap()
    }

    pub fn save(&self, name: &str, metadata: &str, tensors: &[Stored]) {
        let pairs = metadata.split(' ').filter_map(|pair| pair.split_once('='));
        let metadata: HashMap<_, _> =
            pairs.map(|(key, value)| (key.into(), value.into())).collect();
        let views = tensors.iter().map(|&(name, dtype, shape, bytes)| {
            (name, TensorView::new(dtype, shape.into(), bytes).unwrap())
        });
        std::fs::create_dir_all(self.path(name).parent().unwrap()).unwrap();
        std::fs::write(self.path(name), safetensors::serialize(views, Some(metadata)).unwrap())
            .unwrap();
    }

    pub fn load(&self, name: &str, tensor: &str) -> (Dtype, Vec<usize>, Vec<u8>) {
        let bytes = std::fs::read(self.path(name)).unwrap();
        let view = SafeTensors::deserialize(&bytes).unwrap().tensor(tensor).unwrap();
        (view.dtype(), view.shape().into(), view.data().into())
    }

    pub fn list(&self, name: &str) -> Vec<String> {
        let entries = std::fs::read_dir(self.path(name)).unwrap();
        let mut names: Vec<_> =
            entries.map(|entry| entry.unwrap().file_name().into_string().unwrap()).collect();
        names.sort();
        names
    }
}
