//! Which operations there are, and the right that each takes. s3s answers all others with NotImplemented.

use std::sync::Arc;

use s3s::dto::*;
use s3s::{S3, S3Request, S3Response};

use super::access::id_of;
use super::threads::Turn;
use super::{
    Answer, attributes, buckets, cors, lifecycle, listing, multipart, reading, tags, visible, writing,
};
use crate::catalog::Need;
use crate::{Catalog, Served};

pub struct Service(pub Arc<Catalog>);

/// For an operation whose empty answer is the truth.
async fn nothing<I, O: Default>(_: Served, _: S3Request<I>) -> Answer<O> {
    Ok(S3Response::new(O::default()))
}

/// Runs on the runtime, or on a thread that may block. One that is `checking` looks at further rights itself.
macro_rules! run {
    (awaited $work:path, $catalog:expr, $bucket:ident, $request:ident) => {
        $work($bucket, $request).await
    };
    (blocking $work:path, $catalog:expr, $bucket:ident, $request:ident) => {{
        let turn = Turn::take(id_of($request.credentials.as_ref()), &$request.input.bucket).await?;
        turn.run(move || $work(&$bucket, $request)).await
    }};
    (checking $work:path, $catalog:expr, $bucket:ident, $request:ident) => {{
        let turn = Turn::take(id_of($request.credentials.as_ref()), &$request.input.bucket).await?;
        let catalog = $catalog.clone();
        turn.run(move || $work(&catalog, &$bucket, $request)).await
    }};
}

/// Each line has the method of [`Catalog`] that gives the bucket, the [`Need`], and how the work is [`run`].
macro_rules! operations {
    ($($name:ident($input:ident) -> $output:ident: $open:ident $need:ident$(($key:ident))?, $how:ident $work:path;)*) => {
        #[async_trait::async_trait]
        impl S3 for Service {
            $(async fn $name(&self, request: S3Request<$input>) -> Answer<$output> {
                let need = Need::$need$((&request.input.$key))?;
                let bucket = self.0.$open(id_of(request.credentials.as_ref()), &request.input.bucket, need)?;
                run!($how $work, self.0, bucket, request)
            })*

            async fn list_buckets(&self, request: S3Request<ListBucketsInput>) -> Answer<ListBucketsOutput> {
                buckets::list(&self.0, &request).map(S3Response::new)
            }

            async fn create_bucket(&self, request: S3Request<CreateBucketInput>) -> Answer<CreateBucketOutput> {
                buckets::create(&self.0, request).await
            }

            async fn delete_bucket(&self, request: S3Request<DeleteBucketInput>) -> Answer<DeleteBucketOutput> {
                buckets::delete(&self.0, request).await
            }
        }
    };
}

operations! {
    head_bucket(HeadBucketInput) -> HeadBucketOutput: served Part, awaited nothing;
    get_bucket_location(GetBucketLocationInput) -> GetBucketLocationOutput: served Part, awaited nothing;
    get_bucket_versioning(GetBucketVersioningInput) -> GetBucketVersioningOutput: served Part, awaited nothing;
    list_objects(ListObjectsInput) -> ListObjectsOutput: served Part, checking listing::objects;
    list_objects_v2(ListObjectsV2Input) -> ListObjectsV2Output: served Part, checking listing::objects_v2;
    list_object_versions(ListObjectVersionsInput) -> ListObjectVersionsOutput: served Part, checking listing::versions;
    list_multipart_uploads(ListMultipartUploadsInput) -> ListMultipartUploadsOutput: served Part, checking listing::uploads;

    get_object(GetObjectInput) -> GetObjectOutput: served Read(key), awaited reading::get_object;
    head_object(HeadObjectInput) -> HeadObjectOutput: served Read(key), awaited reading::head_object;
    put_object(PutObjectInput) -> PutObjectOutput: store Write(key), awaited writing::put_object;
    copy_object(CopyObjectInput) -> CopyObjectOutput: store Write(key), checking writing::copy;
    delete_object(DeleteObjectInput) -> DeleteObjectOutput: store Write(key), blocking writing::delete;
    delete_objects(DeleteObjectsInput) -> DeleteObjectsOutput: store WritablePart, checking visible::delete_many;

    get_object_attributes(GetObjectAttributesInput) -> GetObjectAttributesOutput: served Read(key), blocking attributes::get;
    get_object_tagging(GetObjectTaggingInput) -> GetObjectTaggingOutput: served Read(key), blocking tags::get;
    put_object_tagging(PutObjectTaggingInput) -> PutObjectTaggingOutput: store Write(key), blocking tags::put;
    delete_object_tagging(DeleteObjectTaggingInput) -> DeleteObjectTaggingOutput: store Write(key), blocking tags::delete;

    get_bucket_cors(GetBucketCorsInput) -> GetBucketCorsOutput: served Whole, blocking cors::get;
    put_bucket_cors(PutBucketCorsInput) -> PutBucketCorsOutput: store Manage, blocking cors::put;
    delete_bucket_cors(DeleteBucketCorsInput) -> DeleteBucketCorsOutput: store Manage, blocking cors::delete;
    get_bucket_lifecycle_configuration(GetBucketLifecycleConfigurationInput)
        -> GetBucketLifecycleConfigurationOutput: served Whole, blocking lifecycle::get;
    put_bucket_lifecycle_configuration(PutBucketLifecycleConfigurationInput)
        -> PutBucketLifecycleConfigurationOutput: store Manage, blocking lifecycle::put;
    delete_bucket_lifecycle(DeleteBucketLifecycleInput) -> DeleteBucketLifecycleOutput: store Manage, blocking lifecycle::delete;

    create_multipart_upload(CreateMultipartUploadInput) -> CreateMultipartUploadOutput: store Write(key), blocking multipart::create;
    upload_part(UploadPartInput) -> UploadPartOutput: store Write(key), awaited multipart::put_part;
    upload_part_copy(UploadPartCopyInput) -> UploadPartCopyOutput: store Write(key), checking multipart::copy_part;
    list_parts(ListPartsInput) -> ListPartsOutput: store Read(key), blocking multipart::list_parts;
    complete_multipart_upload(CompleteMultipartUploadInput) -> CompleteMultipartUploadOutput: store Write(key), blocking multipart::complete;
    abort_multipart_upload(AbortMultipartUploadInput) -> AbortMultipartUploadOutput: store Write(key), blocking multipart::abort;
}
