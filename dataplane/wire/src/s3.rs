//! The headers that S3 stores with an object.

pub const STORED: [&str; 6] = [
    "cache-control",
    "content-disposition",
    "content-encoding",
    "content-language",
    "content-type",
    "expires",
];
/// How the names of the user's own begin.
pub const METADATA: &str = "x-amz-meta-";
