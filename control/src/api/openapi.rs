//! The OpenAPI document: what the routes say of themselves, what each kind of resource has, and what is true of all.

use serde_json::{Value, json};
use utoipa::{OpenApi, PartialSchema, ToSchema};

use super::kind::Kind;
use super::{ApiError, chosen, resources, selection};

#[derive(OpenApi)]
#[openapi(info(title = "Rocewell", description = "The admin API of a Rocewell storage appliance"))]
pub struct Outline;

/// The routes of [`resources`].
pub fn describe_kind<K: Kind>(document: &mut Value) {
    let (stated, status) = (add_schema::<K>(document), add_schema::<K::Status>(document));
    let (noun, words, schema) = (K::NOUN, K::NOUN.replace('_', " "), json!(K::schema()));
    let reply =
        |description: &str, schema: &Value| json!({ "description": description, "content": content(schema) });
    let query = |name: &str, description: &str, schema: Value| json!({ "name": name, "in": "query", "description": description, "schema": schema });
    let labels = json!({ "type": "array", "items": { "type": "string" } });
    let mut filters =
        vec![query(selection::LABEL, "`KEY=VALUE`, or `KEY` for any value. All must hold", labels)];
    filters
        .extend(K::FILTERS.iter().map(|field| query(field, "Only those that have this", reference("Name"))));
    let existing = query("existing", "Serve what the directory holds already", json!({ "type": "boolean" }));
    let options = Vec::from_iter(K::TAKES_EXISTING.then_some(existing));
    // A listener's name is optional in a body.
    let name = if K::KEY == "nqn" {
        "Nqn"
    } else if noun == "bucket" {
        "BucketName"
    } else {
        "Name"
    };
    let key = vec![json!({ "name": K::KEY, "in": "path", "required": true, "schema": reference(name) })];

    let (mut whole, mut part) = (schema.clone(), schema);
    part["required"] = json!([]);
    whole["required"]
        .as_array_mut()
        .into_iter()
        .for_each(|required| required.retain(|field| *field != K::KEY));
    for field in K::READ_ONLY {
        whole["properties"][*field] = json!({ "description": "From an answer. It changes nothing" });
    }
    whole["properties"][chosen::FIELD] = add_schema::<chosen::Chosen>(document);

    let [all, one] = resources::paths::<K>();
    let (so, made) = (reply("It is so", &status), reply("It has been made", &status));
    let listed = json!({ "200": reply("", &json!({ "type": "array", "items": status })) });
    let put = format!("Make the {words} so, whether or not it exists. It may be repeated");
    for (path, method, id, summary, parameters, body, responses) in [
        (&all, "get", format!("list_{noun}s"), format!("List the {words}s"), filters, None, listed),
        (
            &all,
            "post",
            format!("create_{noun}"),
            K::CREATION.into(),
            options.clone(),
            Some(stated),
            json!({ "201": made }),
        ),
        (
            &one,
            "get",
            format!("get_{noun}"),
            format!("Show the {words}"),
            key.clone(),
            None,
            json!({ "200": so }),
        ),
        (
            &one,
            "put",
            format!("put_{noun}"),
            put,
            [key.clone(), options].concat(),
            Some(whole),
            json!({ "200": so, "201": made }),
        ),
        (&one, "patch", format!("change_{noun}"), K::CHANGE.into(), key, Some(part), json!({ "200": so })),
    ] {
        let operation = &mut document["paths"][path][method];
        *operation = json!({ "operationId": id, "summary": summary, "parameters": parameters, "responses": responses });
        operation["tags"] = json!([format!("{noun}s")]);
        if let Some(body) = body {
            operation["requestBody"] = json!({ "required": true, "content": content(&body) });
            operation["responses"]["202"] = reply("It is not yet in effect, and the work goes on", &status);
        }
        for (_, response) in members(&mut operation["responses"]).filter(|_| (path, method) != (&all, "get"))
        {
            response["headers"]["ETag"] =
                json!({ "description": "For If-Match", "schema": { "type": "string" } });
        }
    }
}

pub fn finish(mut document: Value) -> Value {
    let error = add_schema::<ApiError>(&mut document);
    document["components"]["securitySchemes"]["token"] = json!({ "type": "http", "scheme": "bearer" });
    for (path, operations) in members(&mut document["paths"]) {
        let is_resource = ["{name}", "{nqn}", "access-keys/{id}"].iter().any(|part| path.contains(part));
        let needs_token = ["/config", "/audit"].iter().any(|end| path.ends_with(end));
        for (method, operation) in members(operations) {
            operation["responses"]["default"] =
                json!({ "description": "A refusal or a failure", "content": content(&error) });
            operation["security"] = if method == "get" && !needs_token {
                json!([{ "token": [] }, {}])
            } else {
                json!([{ "token": [] }])
            };
            if let Some(parameters) =
                operation["parameters"].as_array_mut().filter(|_| is_resource && method != "get")
            {
                parameters.extend(["If-Match", "If-None-Match"].map(|name| {
                    let schema =
                        json!({ "type": "string", "pattern": r#"^(\*|"[0-9a-f]*"(, ?"[0-9a-f]*")*)$"# });
                    json!({ "name": name, "in": "header", "description": "`*`, or ETags", "schema": schema })
                }));
            }
            operation
                .as_object_mut()
                .into_iter()
                .for_each(|fields| fields.retain(|_, value| !value.is_null()));
        }
    }
    document
}

/// With those that it uses. Returns a reference to it.
fn add_schema<T: ToSchema>(document: &mut Value) -> Value {
    let mut schemas = vec![(T::name().into_owned(), <T as PartialSchema>::schema())];
    T::schemas(&mut schemas);
    for (name, schema) in schemas {
        document["components"]["schemas"][name] = json!(schema);
    }
    reference(&T::name())
}

fn reference(name: &str) -> Value {
    json!({ "$ref": format!("#/components/schemas/{name}") })
}

fn content(schema: &Value) -> Value {
    json!({ "application/json": { "schema": schema } })
}

fn members(object: &mut Value) -> impl Iterator<Item = (&String, &mut Value)> {
    object.as_object_mut().into_iter().flatten()
}
