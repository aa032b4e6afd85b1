//! Who may do what.

use std::sync::Arc;

use s3s::access::{S3Access, S3AccessContext};
use s3s::auth::{Credentials, S3Auth, SecretKey};
use s3s::path::S3Path;
use s3s::{S3Error, S3ErrorCode, S3Result, s3_error};

use crate::Catalog;
use crate::catalog::{Denial, Need};

pub type Caller<'a> = Option<&'a Credentials>;

pub struct Authorizer(pub Arc<Catalog>);

impl Catalog {
    pub(super) fn secret_of(&self, id: &str) -> S3Result<String> {
        self.secret(id).ok_or_else(|| s3_error!(InvalidAccessKeyId, "there is no such access key"))
    }
}

/// No access key has the empty id.
pub fn id_of(caller: Caller<'_>) -> &str {
    caller.map_or("", |caller| &caller.access_key)
}

impl From<Denial> for S3Error {
    fn from(denial: Denial) -> Self {
        let code = match denial {
            Denial::NoBucket => S3ErrorCode::NoSuchBucket,
            Denial::ParentOfPrefix => S3ErrorCode::NoSuchKey,
            Denial::Offline => S3ErrorCode::ServiceUnavailable,
            _ => S3ErrorCode::AccessDenied,
        };
        Self::with_message(code, denial.to_string())
    }
}

#[async_trait::async_trait]
impl S3Auth for Authorizer {
    async fn get_secret_key(&self, id: &str) -> S3Result<SecretKey> {
        self.0.secret_of(id).map(Into::into)
    }
}

#[async_trait::async_trait]
impl S3Access for Authorizer {
    async fn check(&self, request: &mut S3AccessContext<'_>) -> S3Result<()> {
        super::admission::check(request)?;
        // So that only a writer's XML body is ever read. Each operation checks again for the right that it needs.
        let (name, need) = match (request.s3_path(), request.method().is_safe()) {
            (S3Path::Root, _) => return Ok(()),
            _ if request.s3_op().name() == "CreateBucket" => return Ok(()),
            (S3Path::Bucket { bucket }, true) => (bucket, Need::Part),
            (S3Path::Bucket { bucket }, false) => (bucket, Need::WritablePart),
            (S3Path::Object { bucket, key }, true) => (bucket, Need::Read(key)),
            (S3Path::Object { bucket, key }, false) => (bucket, Need::Write(key)),
        };
        Ok(self.0.served(id_of(request.credentials()), name, need).map(drop)?)
    }
}
