//! What the server can reach of a program's own buffers. A proxy alters the library's requests.

use std::io::{BufRead, BufReader, Write};
use std::net::{TcpListener, TcpStream};
use std::sync::{Arc, Mutex};

use rocewell::object::Bucket;
use rocewell_wire::s3rdma::{Descriptor, header};

use crate::library::{connect, options};
use support::s3::*;

type Alteration = Box<dyn FnMut(&mut String, &mut Descriptor) + Send>;

/// It is given the request and the descriptor of each transfer.
#[derive(Clone)]
struct Proxy(Arc<Mutex<Alteration>>);

impl Proxy {
    fn start(site: &Site) -> (Self, Bucket) {
        let (listener, proxy) = (
            TcpListener::bind((loopback_address(), 0)).unwrap(),
            Self(Arc::new(Mutex::new(Box::new(|_, _| ())))),
        );
        let (url, api, theirs) = (
            format!("s3+rdma://{}/models", listener.local_addr().unwrap()),
            api(site, "writer"),
            proxy.clone(),
        );
        std::thread::spawn(move || {
            listener.incoming().for_each(|stream| theirs.forward(stream.unwrap(), &api))
        });
        (proxy, Bucket::connect(&url, &options().require_rdma(true)).unwrap())
    }

    fn forward(&self, mut stream: TcpStream, api: &Api) {
        let mut lines =
            BufReader::new(&stream).lines().map(Result::unwrap).take_while(|line| !line.is_empty());
        let (mut request, mut headers) = (lines.next().unwrap().replace(" HTTP/1.1", ""), Headers::default());
        for line in lines {
            match line.split_once(": ").unwrap() {
                (name @ header::TOKEN, token) => {
                    let mut descriptor = Descriptor::parse(token).unwrap();
                    self.0.lock().unwrap()(&mut request, &mut descriptor);
                    headers = headers.with(name, descriptor);
                }
                (name, value) if name.starts_with("x-amz-rdma") || name == "range" => {
                    headers = headers.with(name, value)
                }
                _ => {}
            }
        }
        if request.starts_with("PUT") {
            headers = headers.without("range");
        }
        let answer = api.call(&request, &headers);
        let names = [header::SESSION, header::BLOB, header::BYTES, "content-range"];
        let kept = names.iter().filter(|name| !answer.header(name).is_empty());
        let kept = String::from_iter(kept.map(|name| format!("{name}: {}\r\n", answer.header(name))));
        let (status, body) = (answer.status, answer.text());
        write!(
            stream,
            "HTTP/1.1 {status} -\r\nconnection: close\r\ncontent-length: {}\r\n{kept}\r\n{body}",
            body.len()
        )
        .unwrap();
    }

    fn alter(&self, alteration: impl FnMut(&mut String, &mut Descriptor) + Send + 'static) {
        *self.0.lock().unwrap() = Box::new(alteration);
    }
}

#[track_caller]
fn expect_refusal<T: std::fmt::Debug>(outcome: Result<T, rocewell::Error>) {
    let error = outcome.unwrap_err();
    assert!(error.to_string().contains("refused a key or an address"), "{error}");
}

#[test]
fn the_server_reaches_only_the_slice_and_only_in_its_direction() {
    let site = s3_site(&[]);
    let (_appliance, mut bytes) = (serve(&site), vec![1; 300]);
    let (proxy, bucket) = Proxy::start(&site);
    bucket.put_from("key", &[2; 100]).unwrap();
    for shift in [-1, 1] {
        proxy.alter(move |_, lent| lent.address = lent.address.wrapping_add_signed(shift));
        expect_refusal(bucket.get_into("key", 0, &mut bytes[100..200]));
        expect_refusal(bucket.put_from("key", &bytes[100..200]));
    }
    proxy.alter(|request, _| {
        *request = if request.starts_with("GET") { "PUT" } else { "GET" }.to_owned() + &request[3..]
    });
    expect_refusal(bucket.get_into("key", 0, &mut bytes[100..200]));
    expect_refusal(bucket.put_from("key", &bytes[100..200]));
    let read_only = bucket.register_read_only(vec![1; 100]).unwrap();
    expect_refusal(bucket.put_from("key", &read_only));
    assert_eq!(
        (bytes, &*read_only, api(&site, "reader").get("key")),
        (vec![1; 300], &[1; 100][..], vec![2; 100])
    );
}

#[test]
fn a_registration_is_reused_and_ends_with_its_handle() {
    struct Watched(Vec<u8>, #[expect(dead_code)] Arc<()>);
    impl AsMut<[u8]> for Watched {
        fn as_mut(&mut self) -> &mut [u8] {
            &mut self.0
        }
    }
    let site = s3_site(&[]);
    let (_appliance, seen, life) = (serve(&site), Arc::new(Mutex::new(Vec::new())), Arc::new(()));
    let ((proxy, bucket), noted) = (Proxy::start(&site), seen.clone());
    proxy.alter(move |_, lent| noted.lock().unwrap().push((lent.key, lent.address)));
    let mut buffer = bucket.register(Watched(random(200), life.clone())).unwrap();
    bucket.put_from("key", &buffer[..100]).unwrap();
    bucket.get_into("key", 0, &mut buffer[100..]).unwrap();
    bucket.put_from("key", &[0; 100]).unwrap();
    let [(key, address), second, other] = seen.lock().unwrap()[..] else { panic!("three transfers") };
    assert!(buffer[..100] == buffer[100..] && second == (key, address + 100) && other.0 != key);

    drop(buffer);
    assert_eq!(Arc::strong_count(&life), 1);
    proxy.alter(move |_, lent| (lent.key, lent.address) = (key, address));
    expect_refusal(bucket.get_into("key", 0, &mut [0; 100]));
}

#[test]
fn a_put_needs_no_writable_memory() {
    static CONSTANT: [u8; 100_000] = [7; 100_000];
    let site = s3_site(&[]);
    let (_appliance, bucket) = (serve(&site), connect(&site, "rdma"));
    assert!(bucket.put_from("plain", &CONSTANT).unwrap().by_rdma);
    assert!(
        bucket.put_from("registered", &bucket.register_read_only(&CONSTANT[..]).unwrap()).unwrap().by_rdma
    );
    assert!(["plain", "registered"].iter().all(|key| api(&site, "reader").get(key) == CONSTANT));
}
