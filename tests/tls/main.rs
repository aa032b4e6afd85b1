//! NVMe/TCP with TLS. The scripted host goes through OpenSSL's client. The guest scenario tries it against Linux.

mod access;
mod common;
mod handshakes;
mod library;
mod openssl;
mod records;
mod tap;
