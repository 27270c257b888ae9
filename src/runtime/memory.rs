//! Whether memory can hold something large.
//!
//! Rust aborts when an allocation fails, and cron would then start a process that aborts on the
//! same row. So code asks here before it handles a large row, and rejects a row that cannot fit.

use std::fs;
use std::path::Path;
use std::sync::LazyLock;

use super::units;
use crate::error::Error;

/// Allocations up to this size are not checked.
pub const LARGE: usize = 1 << 20;
/// Left free for all else that the process allocates meanwhile.
pub const MARGIN: usize = 16 << 20;
/// Memory needed for a row as JSON or COPY text, as a multiple of the row's size: a buffer that may
/// have doubled in growing, and one copy of the text.
pub const AS_TEXT: usize = 3;
/// The same multiple for a row in an SQL statement: its text is put in arrays, quoted and sent.
pub const AS_STATEMENT: usize = 8;

/// The container's memory limit. Exceeding it fails no allocation: the kernel kills the process.
static CONTAINER: LazyLock<usize> = LazyLock::new(|| {
    let groups = fs::read_to_string("/proc/self/cgroup").unwrap_or_default();
    container_limit(Path::new("/sys/fs/cgroup"), &groups).unwrap_or(usize::MAX)
});

/// Whether `more` bytes can be allocated beside the `in_use` bytes that the caller has already.
pub fn has_room(in_use: usize, more: usize) -> bool {
    let mut probe = Vec::<u8>::new();
    let more = more.saturating_add(MARGIN);
    let allocated =
        in_use.saturating_add(more) <= *CONTAINER && probe.try_reserve_exact(more).is_ok();
    // Without `black_box`, the optimizer would remove the unused allocation.
    std::hint::black_box(&mut probe);
    allocated
}

/// Empties a buffer, and gives whether room for exactly `size` bytes could be made in it.
pub fn prepare(buffer: &mut Vec<u8>, size: usize) -> bool {
    buffer.clear();
    buffer.shrink_to(LARGE);
    size <= LARGE || has_room(0, size) && buffer.try_reserve_exact(size).is_ok()
}

/// Whether there is room for `copies` escaped copies of `row`, which is in memory already.
#[inline]
pub fn can_deliver(row: &[u8], copies: usize) -> bool {
    row.len() <= LARGE || has_room(row.len(), escaped_size(row).saturating_mul(copies))
}

/// The most that these bytes can take in JSON, or in an array inside a statement.
fn escaped_size(bytes: &[u8]) -> usize {
    let growth = |byte: &u8| match byte {
        b'\n' | b'\r' | b'\t' | b'"' | b'\'' | b'\\' => 1,
        ..b' ' | 0x7f => 5,
        _ => 0,
    };
    let controls = bytes.windows(2).filter(|pair| matches!(pair, [0xc2, 0x80..0xa0])).count();
    // A byte that is not valid UTF-8 becomes U+FFFD, which takes three bytes.
    let invalid: usize = bytes.utf8_chunks().map(|chunk| chunk.invalid().len()).sum();
    bytes.len() + bytes.iter().map(growth).sum::<usize>() + 4 * controls + 2 * invalid
}

/// The error for `what`, such as "a row of public.orders", when memory cannot hold it.
pub fn too_large(what: impl std::fmt::Display, size: usize) -> Error {
    let size = units::size(size as u64);
    Error::rejected(format!("{what} has {size}, and this process has too little memory for it"))
        .fix("Give walstep more memory")
}

/// The least `memory.max` of this process's control group and of those above it.
fn container_limit(root: &Path, groups: &str) -> Option<usize> {
    let own = Path::new(groups.lines().find_map(|line| line.strip_prefix("0::/"))?);
    let limit = |group| fs::read_to_string(root.join(group).join("memory.max")).ok();
    own.ancestors().filter_map(|group| limit(group)?.trim().parse().ok()).min()
}

/// Gives freed memory back to the system. glibc keeps freed memory for the thread that used it, so
/// large allocations on one thread after another would add up.
pub fn return_freed() {
    #[cfg(all(target_os = "linux", target_env = "gnu"))]
    // SAFETY: `malloc_trim` has no preconditions.
    unsafe {
        nix::libc::malloc_trim(0);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_least_limit_among_the_enclosing_groups_counts() {
        let root = tempfile::tempdir().unwrap();
        for (group, limit) in [("", "9000\n"), ("a", "700\n"), ("a/b", "max\n"), ("c", "5\n")] {
            fs::create_dir_all(root.path().join(group)).unwrap();
            fs::write(root.path().join(group).join("memory.max"), limit).unwrap();
        }
        assert_eq!(container_limit(root.path(), "1:cpu:/c\n0::/a/b\n"), Some(700));
        assert_eq!(container_limit(root.path(), "0::/\n"), Some(9000));
        assert_eq!(container_limit(root.path(), ""), None);
    }
}
