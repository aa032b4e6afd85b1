//! The OpenAPI document: what the routes say of themselves, and what is true of them all.

use serde_json::{Value, json};
use utoipa::{OpenApi, PartialSchema};

use super::ApiError;

#[derive(OpenApi)]
#[openapi(info(title = "Rocewell", description = "The admin API of a Rocewell storage appliance"))]
pub struct Outline;

pub fn document(routes: &utoipa::openapi::OpenApi) -> Value {
    let mut document = json!(routes);
    let mut components = document["components"].take();
    components["schemas"]["Error"] = json!(ApiError::schema());
    components["securitySchemes"]["token"] = json!({ "type": "http", "scheme": "bearer" });
    for (method, operation) in members(&mut document["paths"]).flat_map(|(_, path)| members(path)) {
        operation["responses"]["default"] = json!({
            "description": "A refusal or a failure",
            "content": { "application/json": { "schema": { "$ref": "#/components/schemas/Error" } } },
        });
        operation["security"] =
            if method == "get" { json!([{ "token": [] }, {}]) } else { json!([{ "token": [] }]) };
        if method == "patch" {
            let body = &mut operation["requestBody"]["content"]["application/json"]["schema"];
            require_nothing(body, &components["schemas"]);
        }
    }
    document["components"] = components;
    document
}

/// A PATCH takes any of the fields that a POST takes, and has no defaults.
fn require_nothing(body: &mut Value, schemas: &Value) {
    if let Some(name) = body["$ref"].as_str().and_then(|reference| reference.rsplit('/').next()) {
        *body = schemas[name].clone();
        body["required"] = json!([]);
    }
}

fn members(object: &mut Value) -> impl Iterator<Item = (&String, &mut Value)> {
    object.as_object_mut().into_iter().flatten()
}
