//! How much memory this process may use.

use std::fs;
use std::path::Path;

/// The machine's memory, or the limit of a control group that holds this process, if that is lower.
pub fn memory_limit() -> u64 {
    let groups = fs::read_to_string("/proc/self/cgroup").unwrap_or_default();
    let info = rustix::system::sysinfo();
    let machine = info.totalram.saturating_mul(info.mem_unit.into());
    group_limit(Path::new("/sys/fs/cgroup"), &groups).map_or(machine, |limit| limit.min(machine))
}

fn group_limit(root: &Path, groups: &str) -> Option<u64> {
    let files = groups.lines().filter_map(|line| match line.split_once(':')?.1.split_once(":/")? {
        ("", group) => Some((root.to_owned(), group, "memory.max")),
        ("memory", group) => Some((root.join("memory"), group, "memory.limit_in_bytes")),
        _ => None,
    });
    let files = files.flat_map(|(root, group, file)| {
        Path::new(group).ancestors().map(move |group| root.join(group).join(file))
    });
    files.filter_map(|file| fs::read_to_string(file).ok()?.trim().parse().ok()).min()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_lowest_limit_above_the_process_counts() {
        let root = tempfile::tempdir().unwrap();
        fs::create_dir_all(root.path().join("slice/service")).unwrap();
        fs::create_dir(root.path().join("memory")).unwrap();
        for (file, limit) in [
            ("slice/service/memory.max", "max"),
            ("slice/memory.max", "700\n"),
            ("memory/memory.limit_in_bytes", "9"),
        ] {
            fs::write(root.path().join(file), limit).unwrap();
        }
        assert_eq!(group_limit(root.path(), "0::/slice/service\n"), Some(700));
        assert_eq!(group_limit(root.path(), "4:memory:/unseen\n0::/\n"), Some(9));
        assert_eq!(group_limit(root.path(), "0::/other\n"), None);
    }
}
