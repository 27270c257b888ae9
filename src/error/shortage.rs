//! The system refuses walstep another descriptor or thread. Such a shortage may pass, and has the
//! same fix whichever call meets it.

use nix::libc::{EMFILE, ENFILE};

pub const FIX_FOR_THREADS: &str = "Raise the limit on processes and threads, or on memory: \
    `ulimit -u` or `ulimit -v` in the shell that starts walstep, or TasksMax in its systemd unit";

/// Recognises a shortage of descriptors by the code at the end of an `io::Error`'s text. Any open,
/// socket or pipe can fail so, and most crates keep only that text in their own errors.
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
