//! What the kernel says about RDMA on an interface. It needs no library, so it can tell what is missing.

use std::fs;
use std::net::{IpAddr, Ipv6Addr};
use std::path::{Path, PathBuf};

/// Linux stacks at most this many interfaces (VLAN on bond on NIC, and so on).
const STACK_DEPTH_MAX: u32 = 8;

#[derive(Debug, PartialEq, Eq)]
pub(super) enum Support {
    /// This RDMA device has a RoCEv2 GID for the address.
    Owned {
        device: String,
    },
    /// This RDMA device serves the interface, but has no GID for the address.
    GidMissing {
        device: String,
    },
    /// This NIC offers an RDMA function that no RoCE device has taken up.
    DriverMissing {
        nic: String,
    },
    None,
}

/// The `class` of the functions below, outside tests.
pub(super) fn class() -> &'static Path {
    Path::new("/sys/class")
}

pub(super) fn support(class: &Path, interface: &str, address: IpAddr) -> Support {
    let mut serving = None;
    for (device, path) in entries(&class.join("infiniband")) {
        for (_, port) in entries(&path.join("ports")) {
            let gids = Vec::from_iter(roce_gids(&port).filter(|gid| gid.interface == interface));
            if gids.iter().any(|gid| gid.address == address) {
                return Support::Owned { device };
            }
            if !gids.is_empty() {
                serving = Some(device.clone());
            }
        }
    }
    match serving {
        Some(device) => Support::GidMissing { device },
        None => capable_nic(&class.join("net"), interface, STACK_DEPTH_MAX)
            .map_or(Support::None, |nic| Support::DriverMissing { nic }),
    }
}

pub(super) fn interfaces_of(class: &Path, device: &str) -> Vec<String> {
    let is_it = |(name, path): &(String, PathBuf)| {
        let link = fs::read_link(path.join("device")).unwrap_or_default();
        let address = link.file_name().and_then(|address| address.to_str());
        // The first part, the domain, is usually left out.
        name == device
            || address
                .is_some_and(|address| [Some(address), address.strip_prefix("0000:")].contains(&Some(device)))
    };
    let ports =
        entries(&class.join("infiniband")).filter(is_it).flat_map(|(_, path)| entries(&path.join("ports")));
    let gids = ports.flat_map(|(_, port)| entries(&port.join("gid_attrs/ndevs")));
    gids.filter_map(|(_, gid)| Some(fs::read_to_string(gid).ok()?.trim().to_owned())).collect()
}

/// Where a port's table has the address as a RoCEv2 GID.
pub(super) fn gid_indices(class: &Path, device: &str, port: u8, address: IpAddr) -> Vec<u8> {
    let port = class.join(format!("infiniband/{device}/ports/{port}"));
    let own = roce_gids(&port).filter(|gid| gid.address == address);
    let mut indices = Vec::from_iter(own.filter_map(|gid| gid.index.parse().ok()));
    indices.sort_unstable();
    indices
}

struct Gid {
    index: String,
    address: IpAddr,
    interface: String,
}

fn roce_gids(port: &Path) -> impl Iterator<Item = Gid> {
    let read = |table: &str, index: &str| {
        Some(fs::read_to_string(port.join(table).join(index)).ok()?.trim().to_owned())
    };
    entries(&port.join("gids")).filter_map(move |(index, _)| {
        read("gid_attrs/types", &index).filter(|kind| kind == "RoCE v2")?;
        let address = read("gids", &index)?.parse::<Ipv6Addr>().ok()?.to_canonical();
        Some(Gid { address, interface: read("gid_attrs/ndevs", &index)?, index })
    })
}

/// An Ethernet driver announces an RDMA function as an auxiliary device, such as `mlx5_core.rdma.0` or
/// `ice.roce.0`, whether or not the RDMA driver is loaded.
fn capable_nic(net: &Path, interface: &str, depth: u32) -> Option<String> {
    let path = net.join(interface);
    let is_rdma = |name: &str| matches!(name.split('.').nth(1), Some("rdma" | "roce" | "ib"));
    if entries(&path.join("device")).any(|(name, _)| is_rdma(&name)) {
        return Some(interface.to_owned());
    }
    // Linux gives a NIC GIDs for the addresses of every interface above it (`roce_gid_mgmt.c`).
    let depth = depth.checked_sub(1)?;
    entries(&path).find_map(|(name, _)| capable_nic(net, name.strip_prefix("lower_")?, depth))
}

fn entries(directory: &Path) -> impl Iterator<Item = (String, PathBuf)> + use<> {
    let entries = fs::read_dir(directory).into_iter().flatten().flatten();
    entries.map(|entry| (entry.file_name().to_string_lossy().into_owned(), entry.path()))
}

#[cfg(test)]
mod tests {
    use super::*;

    const MAPPED: &str = "0000:0000:0000:0000:0000:ffff:c000:0202\n";

    fn class_with(files: &[(&str, &str)]) -> tempfile::TempDir {
        let class = tempfile::tempdir().unwrap();
        for (name, content) in files {
            let path = class.path().join(name);
            fs::create_dir_all(path.parent().unwrap()).unwrap();
            fs::write(path, content).unwrap();
        }
        class
    }

    fn support_with(files: &[(&str, &str)], interface: &str) -> Support {
        support(class_with(files).path(), interface, "192.0.2.2".parse().unwrap())
    }

    #[test]
    fn an_address_is_found_in_one_port_s_table() {
        let class = class_with(&[
            ("infiniband/mlx5_0/ports/12/gids/254", MAPPED),
            ("infiniband/mlx5_0/ports/12/gid_attrs/types/254", "RoCE v2\n"),
            ("infiniband/mlx5_0/ports/12/gid_attrs/ndevs/254", "eth0\n"),
        ]);
        let indices =
            |port, address: &str| gid_indices(class.path(), "mlx5_0", port, address.parse().unwrap());
        assert_eq!(
            [indices(12, "192.0.2.2"), indices(1, "192.0.2.2"), indices(12, "192.0.2.3")],
            [vec![254], vec![], vec![]]
        );
    }

    fn support_with_gid(gid: &str, kind: &str, interface: &str) -> Support {
        let files = [
            ("infiniband/mlx5_0/ports/1/gids/3", gid),
            ("infiniband/mlx5_0/ports/1/gid_attrs/types/3", kind),
            ("infiniband/mlx5_0/ports/1/gid_attrs/ndevs/3", "eth0\n"),
        ];
        support_with(&files, interface)
    }

    #[test]
    fn only_a_roce_v2_gid_on_the_same_interface_owns_an_address() {
        assert_eq!(support_with_gid(MAPPED, "RoCE v2\n", "eth0"), Support::Owned { device: "mlx5_0".into() });
        assert_eq!(support_with_gid(MAPPED, "IB/RoCE v1\n", "eth0"), Support::None);
        assert_eq!(support_with_gid(MAPPED, "RoCE v2\n", "eth1"), Support::None);
    }

    #[test]
    fn a_device_is_found_by_its_name_or_its_pci_address() {
        let class = tempfile::tempdir().unwrap();
        let device = class.path().join("infiniband/mlx5_0");
        fs::create_dir_all(device.join("ports/1/gid_attrs/ndevs")).unwrap();
        fs::write(device.join("ports/1/gid_attrs/ndevs/0"), "eth0\n").unwrap();
        std::os::unix::fs::symlink("../../../0000:3b:00.0", device.join("device")).unwrap();
        for name in ["mlx5_0", "0000:3b:00.0", "3b:00.0"] {
            assert_eq!(interfaces_of(class.path(), name), ["eth0"]);
        }
        assert!(interfaces_of(class.path(), "mlx5_1").is_empty());
    }

    #[test]
    fn a_device_without_the_gid_is_waited_for() {
        let support = support_with_gid("fe80::1\n", "RoCE v2\n", "eth0");
        assert_eq!(support, Support::GidMissing { device: "mlx5_0".into() });
    }

    #[test]
    fn a_capable_nic_is_found_under_a_vlan_a_bond_and_a_bridge() {
        let files = [
            ("net/vlan7/lower_bond0", ""),
            ("net/bond0/lower_eth0", ""),
            ("net/br0/lower_eth0", ""),
            ("net/br0/bridge", ""),
            ("net/eth0/device/mlx5_core.rdma.0", ""),
            ("net/eth1/device/mlx5_core.eth.0", ""),
        ];
        assert_eq!(support_with(&files, "vlan7"), Support::DriverMissing { nic: "eth0".into() });
        assert_eq!(support_with(&files, "br0"), Support::DriverMissing { nic: "eth0".into() });
        assert_eq!(support_with(&files, "eth1"), Support::None);
    }
}
