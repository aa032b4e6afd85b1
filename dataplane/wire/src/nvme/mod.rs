//! NVMe and NVMe over Fabrics, as both the target and the initiator see them.
//!
//! Every structure has the specification's layout, alignment 1 and little-endian fields, so any bytes of the
//! right length are a value: read with `zerocopy::FromBytes`, write with `zerocopy::IntoBytes`. `default()`
//! is all zeros.

/// Declares a structure of the specification and checks its size at compile time.
macro_rules! layout {
    ($(#[$meta:meta])* pub struct $name:ident[$size:expr] { $($fields:tt)* }) => {
        $(#[$meta])*
        #[derive(Clone, Copy, Debug, PartialEq, Eq)]
        #[derive(zerocopy::FromBytes, zerocopy::IntoBytes, zerocopy::Immutable)]
        #[derive(zerocopy::KnownLayout, zerocopy::Unaligned)]
        #[repr(C)]
        pub struct $name { $($fields)* }

        impl $name {
            pub const SIZE: usize = $size;
        }

        impl Default for $name {
            #[inline]
            fn default() -> Self {
                zerocopy::FromZeros::new_zeroed()
            }
        }

        const _: () = assert!(size_of::<$name>() == $size);
    };
}

/// Checks field offsets at compile time, where a miscounted gap would otherwise go unseen.
macro_rules! offsets {
    ($name:ident { $($field:ident: $offset:expr),* $(,)? }) => {
        $(const _: () = assert!(std::mem::offset_of!($name, $field) == $offset);)*
    };
}

mod command;
mod completion;
pub mod event;
pub mod fabrics;
pub mod feature;
pub mod identify;
pub mod log;
pub mod opcode;
pub mod property;
pub mod rdma;
pub mod reservation;
mod status;
pub mod tcp;
#[cfg(test)]
mod tests;
pub mod text;

pub use command::{Command, CopyRange, DsmRange, Fuse, Sgl, SglDescriptor};
pub use completion::Completion;
pub use status::Status;

/// The namespace identifier that means every namespace.
pub const NSID_ALL: u32 = u32::MAX;
