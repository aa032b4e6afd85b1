// The JavaScript SDK with its default settings. Its endpoint and keys come from the environment.

const assert = require("node:assert/strict");
const { randomBytes } = require("node:crypto");
const { createReadStream, writeFileSync } = require("node:fs");
const { S3, GetObjectCommand, PutObjectCommand, UploadPartCommand, paginateListObjectsV2 } = require("@aws-sdk/client-s3");
const { Upload } = require("@aws-sdk/lib-storage");
const { getSignedUrl } = require("@aws-sdk/s3-request-presigner");

const s3 = new S3();
const Bucket = "run-javascript";

async function assertHolds(Key, bytes) {
  const { Body } = await s3.getObject({ Bucket, Key });
  assert(bytes.equals(await Body.transformToByteArray()), Key);
}

async function follow(command, options) {
  const response = await fetch(await getSignedUrl(s3, command), options);
  assert.equal(response.status, 200, response.ok ? "" : await response.text());
  return response;
}

async function objects(small, large) {
  await s3.putObject({ Bucket, Key: "a dir/é +", Body: small, Tagging: "kind=small" });
  await assertHolds("a dir/é +", small);
  assert.deepEqual((await s3.getObjectTagging({ Bucket, Key: "a dir/é +" })).TagSet, [{ Key: "kind", Value: "small" }]);
  writeFileSync("large", large);
  await s3.putObject({ Bucket, Key: "stream", Body: createReadStream("large") });
  await assertHolds("stream", large);
  await new Upload({ client: s3, params: { Bucket, Key: "parts", Body: createReadStream("large") } }).done();
  await s3.copyObject({ Bucket, Key: "copy", CopySource: `${Bucket}/parts` });
  await assertHolds("copy", large);
  await assert.rejects(s3.getObject({ Bucket, Key: "absent" }), (error) => error.name === "NoSuchKey" && !!error.$metadata.requestId);
}

// Their queries have the checksum of an empty body.
async function links(body) {
  const object = { Bucket, Key: "link" };
  await follow(new PutObjectCommand({ ...object, Metadata: { note: "kept" } }), { method: "PUT", body });
  assert.deepEqual((await s3.headObject(object)).Metadata, { note: "kept" });
  assert(body.equals(Buffer.from(await (await follow(new GetObjectCommand(object))).arrayBuffer())));

  const { UploadId } = await s3.createMultipartUpload(object);
  const part = await follow(new UploadPartCommand({ ...object, UploadId, PartNumber: 1 }), { method: "PUT", body: "part" });
  const Parts = [{ PartNumber: 1, ETag: part.headers.get("etag") }];
  await s3.completeMultipartUpload({ ...object, UploadId, MultipartUpload: { Parts } });
  await assertHolds("link", Buffer.from("part"));
}

async function main() {
  await s3.createBucket({ Bucket });
  await objects(randomBytes(4097), randomBytes((11 << 20) + 1));
  await links(randomBytes(100_000));
  const keys = [];
  for await (const { Contents } of paginateListObjectsV2({ client: s3, pageSize: 2 }, { Bucket })) {
    keys.push(...Contents.map(({ Key }) => Key));
  }
  await s3.deleteObjects({ Bucket, Delete: { Objects: keys.map((Key) => ({ Key })) } });
  await s3.deleteBucket({ Bucket });
  console.log(JSON.stringify(keys));
}

main();
