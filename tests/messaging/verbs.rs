//! The subjects that need no appliance, on verbs. `FABRIC_ADDRESS` names the device.

pub mod local;

mod driver;
mod matching;
mod workers;
