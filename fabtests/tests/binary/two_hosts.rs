//! A server and a client that were started apart.

use std::io::{Read, Write};
use std::net::{TcpListener, TcpStream};

use socket2::{Domain, Socket, Type};

use crate::support::{Running, against, run};

#[test]
fn both_sides_report_the_case() {
    let has_ipv6 = TcpListener::bind("[::1]:0").is_ok();
    for host in ["127.0.0.1", "localhost"].into_iter().chain(has_ipv6.then_some("::1")) {
        let line = "shared_ctx -p tcp -e msg --ep-count 8 --json";
        let (server, address) = Running::server(line, host);
        let port = address.rsplit_once(':').unwrap().1;
        assert_eq!(run(&format!("{line} {host} -P {port}")).exited(0).column("status"), ["passed"]);
        assert_eq!(server.wait().exited(0).column("status"), ["passed"]);
    }
}

#[test]
fn a_server_of_the_suite_runs_the_part_that_its_client_picks() {
    let (server, address) = Running::server("run --server", "127.0.0.1");
    run(&format!("run tagged_bw,msg_pingpong {address} -p tcp"))
        .exited(0)
        .said("2 passed, 0 failed, 0 skipped");
    server.wait().exited(0).said("2 passed, 0 failed, 0 skipped");
}

#[test]
fn a_server_posts_the_traffic_that_its_client_picks() {
    let line = "rdm_tagged_bw -p tcp -S 8 -I 8 -W 4 --json";
    let (server, address) = Running::server(line, "127.0.0.1");
    assert_eq!(run(&format!("{line} {address} --traffic rpc")).exited(0).column("status"), ["passed"]);
    assert_eq!(server.wait().exited(0).column("status"), ["passed"]);
}

#[test]
fn different_command_lines_fail_on_both_sides() {
    for (client, difference) in [
        ("rdm", "`shared_ctx` and the client with `rdm`"),
        ("shared_ctx -e msg", "`-e rdm` and the client with `-e msg`"),
        ("shared_ctx -S 1T", "`shared_ctx` and the client with `shared_ctx -S 1099511627776`"),
    ] {
        let (server, address) = Running::server("shared_ctx -p tcp", "127.0.0.1");
        run(&format!("{client} -p tcp {address}")).exited(1).said(difference);
        server.wait().exited(1).said(difference);
    }
}

#[test]
fn a_server_outlasts_a_visitor_that_is_not_fabtest() {
    let (server, address) = Running::server("rdm -p tcp", "127.0.0.1");
    let mut visitor = TcpStream::connect(&address).unwrap();
    visitor.write_all(b"GET / HTTP/1.1\r\n\r\n").unwrap();
    let _ = visitor.read_to_end(&mut Vec::new());
    run(&format!("rdm -p tcp {address}")).exited(0);
    server.wait().exited(0).said("it is not fabtest; still waiting");
}

#[test]
fn a_client_names_what_is_wrong_with_its_server() {
    against("rdm -p tcp", b"SSH-2.0-x\r\n".to_vec()).exited(1).said("it is not fabtest");
    against("rdm -p tcp", b"fabtest\x09".to_vec()).exited(1).said("version 9");
    against("rdm -p tcp", b"fabtest\x01\x01\xff\xff\xff\xff".to_vec())
        .exited(1)
        .said("a frame of 4294967295 bytes");
    against("rdm -p tcp", b"fabtest\x01\x05\x01\0\0\0{".to_vec()).exited(1).said("EOF while parsing");
}

#[test]
fn neither_side_waits_past_its_timeout_for_the_other_to_come() {
    let (server, _) = Running::server("rdm --timeout 100ms", "127.0.0.1");
    server.wait().exited(1).said("no client came in 100ms");

    // Bound and not listening, so the port is ours and refuses.
    let closed = Socket::new(Domain::IPV4, Type::STREAM, None).unwrap();
    closed.bind(&"127.0.0.1:0".parse::<std::net::SocketAddr>().unwrap().into()).unwrap();
    let address = closed.local_addr().unwrap().as_socket().unwrap();
    run(&format!("rdm {address} --timeout 100ms"))
        .exited(1)
        .said(&format!("cannot reach a server at {address}"));
}

#[test]
fn a_port_that_is_taken_is_named() {
    let taken = TcpListener::bind("127.0.0.1:0").unwrap();
    let address = taken.local_addr().unwrap();
    run(&format!("rdm -s {address}")).exited(1).said(&format!("cannot listen at {address}"));
}
