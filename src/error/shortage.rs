//! Fixes for a shortage: the system refuses walstep another file descriptor or thread. A shortage
//! may pass by itself, and has the same fix whichever call failed.

use nix::libc::{EMFILE, ENFILE};

pub const FIX_FOR_THREADS: &str = "Raise the limit on processes and threads, or on memory: \
    `ulimit -u` or `ulimit -v` in the shell that starts walstep, or TasksMax in its systemd unit";

/// Recognises a shortage of descriptors by the code at the end of an `io::Error`'s text. Opening
/// any file, socket or pipe can fail this way, and most crates keep only the error's text.
pub fn fix_for_descriptors(cause: &str) -> Option<&'static str> {
    let (_, code) = cause.strip_suffix(')')?.rsplit_once("(os error ")?;
    match code.parse().ok()? {
        EMFILE => Some(
            "Raise the limit on open files: `ulimit -n` in the shell that starts walstep, or \
             LimitNOFILE in its systemd unit",
        ),
        ENFILE => {
            Some("End the programs that hold many files open, or raise the kernel's fs.file-max")
        }
        _ => None,
    }
}
