//! HTTP through the gateway. Every request is checked, logged, and written out afresh.
//!
//! One connection of the command's has one to the server, of the same version.

use std::{cell::Cell, convert::Infallible, future::Future, net::IpAddr, rc::Rc};

use http_body_util::{Either, Full};
use hyper::{
    Method, Request, Response, StatusCode, Uri,
    body::{Bytes, Incoming},
    client::conn as client,
    header::{self, HeaderValue},
    server::conn as server,
    service::service_fn,
    upgrade::OnUpgrade,
};
use hyper_util::rt::{TokioIo, TokioTimer};
use tokio::{sync::Mutex, task::spawn_local};

use super::{
    connection::{Connection, HEAD_TIME_LIMIT, MAX_HEAD},
    dial::{Dialled, Failure, Forwarding, Traffic},
    framing::Ambiguity,
    frugal::frugal,
    journal::{Kind, Record},
    refusal::Refusal,
    relay::{Meter, Stream},
    reply::Reply,
    request_path::{self, UPGRADE},
    secrets::Mask,
    tls::{Tls, Upstream},
};
use crate::plan::peer::Peer;

/// Frameworks take a request for one of the method that these name.
const METHOD_OVERRIDES: [&str; 3] =
    ["x-http-method-override", "x-http-method", "x-method-override"];

const MAX_HEADERS: usize = 256;
const MAX_STREAMS: u32 = 100;

type Answer = Response<Either<Reply, Full<Bytes>>>;

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Version {
    One,
    Two,
}

impl Version {
    pub(super) fn of_alpn(protocol: &[u8]) -> Option<Self> {
        match protocol {
            b"h2" => Some(Self::Two),
            b"http/1.1" | b"http/1.0" => Some(Self::One),
            _ => None,
        }
    }

    pub(super) fn of_plain(opening: &[u8]) -> Self {
        if opening.starts_with(b"PRI * ") { Self::Two } else { Self::One }
    }
}

#[derive(Clone, Copy)]
struct OnThisThread;

impl<F: Future + 'static> hyper::rt::Executor<F> for OnThisThread {
    fn execute(&self, task: F) {
        spawn_local(task);
    }
}

/// A stream to the server that has carried no request yet.
struct Fresh {
    stream: Box<dyn Stream>,
    address: Option<IpAddr>,
    proxy: Option<Forwarding>,
}

enum Sender {
    One(client::http1::SendRequest<Incoming>),
    Two(client::http2::SendRequest<Incoming>),
}

struct Link {
    sender: Sender,
    address: Option<IpAddr>,
    proxy: Option<Forwarding>,
}

pub(super) struct Session {
    connection: Rc<Connection>,
    version: Version,
    /// With the host that the server must prove to be.
    tls: Option<(&'static Tls, Peer)>,
    /// The outcome of dialling before the first request came.
    first: Cell<Option<Result<Fresh, Failure>>>,
    link: Mutex<Option<Link>>,
    ambiguity: Ambiguity,
}

impl From<Dialled> for Fresh {
    fn from(Dialled { stream, address, proxy }: Dialled) -> Self {
        Self { stream: Box::new(stream), address, proxy }
    }
}

impl Session {
    pub(super) fn plain(
        connection: Rc<Connection>,
        version: Version,
        server: Option<Dialled>,
    ) -> Self {
        let first = Cell::new(server.map(|server| Ok(server.into())));
        Self {
            connection,
            version,
            tls: None,
            first,
            link: Mutex::default(),
            ambiguity: Ambiguity::default(),
        }
    }

    pub(super) fn secure(
        connection: Rc<Connection>,
        version: Version,
        tls: &'static Tls,
        host: Peer,
        server: Result<(Upstream, Option<IpAddr>), Failure>,
    ) -> Self {
        let first = server.map(|(stream, address)| Fresh {
            stream: Box::new(stream),
            address,
            proxy: None,
        });
        Self {
            tls: Some((tls, host)),
            first: Cell::new(Some(first)),
            ..Self::plain(connection, version, None)
        }
    }

    async fn dial(&self) -> Result<Fresh, Failure> {
        let Some((tls, host)) = &self.tls else {
            let traffic =
                if self.version == Version::One { Traffic::PlainHttp } else { Traffic::Other };
            return Ok(self.connection.dial(traffic).await?.into());
        };
        let Dialled { stream, address, .. } = self.connection.dial(Traffic::Other).await?;
        let protocol = if self.version == Version::Two { "h2" } else { "http/1.1" };
        let stream = Box::pin(tls.connect(stream, host, vec![protocol.into()])).await?;
        Ok(Fresh { stream: Box::new(stream), address, proxy: None })
    }

    async fn open_link(&self) -> Result<Link, Failure> {
        let Fresh { stream, address, proxy } = match self.first.take() {
            Some(first) => first,
            None => self.dial().await,
        }?;
        let stream = TokioIo::new(frugal(stream, &self.connection.context.slots));
        let sender = if self.version == Version::One {
            let mut builder = client::http1::Builder::new();
            builder.preserve_header_case(true).max_buf_size(MAX_HEAD).max_headers(MAX_HEADERS);
            let (sender, driver) = builder.handshake(stream).await?;
            spawn_local(driver.with_upgrades());
            Sender::One(sender)
        } else {
            let mut builder = client::http2::Builder::new(OnThisThread);
            builder.max_header_list_size(max_header_list());
            let (sender, driver) = Box::pin(builder.handshake(stream)).await?;
            spawn_local(driver);
            Sender::Two(sender)
        };
        Ok(Link { sender, address, proxy })
    }

    /// Returns the reply, and the address that it came from.
    async fn send(
        &self,
        mut request: Request<Incoming>,
    ) -> Result<(Response<Incoming>, Option<IpAddr>), Failure> {
        let mut slot = self.link.lock().await;
        let is_open = match slot.as_mut().map(|link| &mut link.sender) {
            Some(Sender::One(sender)) => sender.ready().await.is_ok(),
            Some(Sender::Two(sender)) => sender.ready().await.is_ok(),
            None => false,
        };
        let Link { sender, address, proxy } = match slot.take() {
            Some(link) if is_open => slot.insert(link),
            _ => slot.insert(self.open_link().await?),
        };
        let address = *address;
        let reply = match sender {
            Sender::One(sender) => {
                address_request(&mut request, proxy.as_ref())?;
                sender.send_request(request).await
            }
            Sender::Two(sender) => {
                let reply = sender.send_request(request);
                // Other streams need not wait for this one.
                drop(slot);
                reply.await
            }
        };
        Ok((reply?, address))
    }

    /// Returns the rule that allows the request, and the host that it names.
    fn authorise(
        &self,
        request: &Request<Incoming>,
        is_upgrade: bool,
    ) -> Result<(String, Option<Peer>), Refusal> {
        let Connection { context, route, .. } = &*self.connection;
        let headers = request.headers();
        if headers.contains_key(header::TRANSFER_ENCODING) && self.ambiguity.was_seen() {
            return Err(Refusal::Malformed(
                "the request has both Content-Length and Transfer-Encoding",
            ));
        }
        let claimed = claimed_host(request)?;
        claimed.iter().try_for_each(|claimed| context.judge.claim(&route.destination, claimed))?;

        let overrides = METHOD_OVERRIDES.iter().flat_map(|name| headers.get_all(*name));
        let overrides =
            overrides.map(|method| String::from_utf8_lossy(method.as_bytes()).into_owned());
        let own = if is_upgrade { UPGRADE } else { request.method().as_str() };
        let mut methods: Vec<_> = [own.to_owned()].into_iter().chain(overrides).collect();
        if is_upgrade && request.method() != Method::GET {
            methods.push(request.method().to_string());
        }
        let asked = request_path::Request { methods, path: request.uri().path() };
        // The name in the hello picks the site for some servers, whatever the request says.
        if let Some((_, server_name)) = &self.tls {
            context.judge.request(route, Some(server_name), &asked)?;
        }
        Ok((context.judge.request(route, claimed.as_ref(), &asked)?, claimed))
    }

    async fn forward(
        &self,
        mut request: Request<Incoming>,
        record: &mut Record,
    ) -> Result<Answer, Failure> {
        let Connection { context, route, .. } = &*self.connection;
        let is_upgrade = keep_upgrade(&mut request);
        let (rule, claimed) = self.authorise(&request, is_upgrade)?;
        record.rule = rule;
        record.host = record.host.take().or_else(|| Some(claimed?.name()?.to_string()));
        context.journal.log(record);

        for name in [header::PROXY_AUTHORIZATION.as_str(), "proxy-connection"] {
            request.headers_mut().remove(name);
        }
        let mask = if self.tls.is_some() {
            context.secrets.reveal(&mut request, &route.destination)
        } else {
            Mask::default()
        };
        if !mask.is_empty() {
            // An echo could not be seen in a compressed reply.
            request
                .headers_mut()
                .insert(header::ACCEPT_ENCODING, HeaderValue::from_static("identity"));
        }
        let is_connect = request.method() == Method::CONNECT;
        let client = (is_upgrade || is_connect).then(|| hyper::upgrade::on(&mut request));
        let (mut reply, address) = self.send(request).await?;
        let status = reply.status();
        let record = Record {
            kind: Kind::Response,
            address,
            status: Some(status.as_u16()),
            ..record.clone()
        };
        if status == StatusCode::SWITCHING_PROTOCOLS || is_connect && status.is_success() {
            let client = client.ok_or_else(|| {
                Failure::Unreachable("the server switched protocols unasked".into())
            })?;
            spawn_local(tunnel(
                Rc::clone(&self.connection),
                record.clone(),
                client,
                hyper::upgrade::on(&mut reply),
            ));
        }
        mask.headers(reply.headers_mut());
        if !mask.is_empty() {
            reply.extensions_mut().remove::<hyper::ext::ReasonPhrase>();
        }
        Ok(reply.map(|body| Either::Left(Reply::new(context, record, body, mask))))
    }

    async fn answer(self: Rc<Self>, request: Request<Incoming>) -> Result<Answer, Infallible> {
        let Connection { context, id, route, .. } = &*self.connection;
        let known = route.addresses.first().copied().filter(|_| route.addresses.len() == 1);
        let mut record = Record::along(*id, route, known)
            .of_request(request.method().as_str(), request.uri().path());
        Ok(self.forward(request, &mut record).await.unwrap_or_else(|failure| {
            let (status, text) = failure.as_reply(&route.destination);
            if let Failure::Unreachable(_) = failure {
                context.journal.log(&Record {
                    kind: Kind::Response,
                    status: Some(status.as_u16()),
                    ..record.clone()
                });
            }
            failure.report(context, record, &route.destination);
            let mut answer = Response::new(Either::Right(Full::from(text)));
            *answer.status_mut() = status;
            answer
                .headers_mut()
                .insert(header::CONTENT_TYPE, HeaderValue::from_static("text/plain"));
            if self.version == Version::One {
                answer.headers_mut().insert(header::CONNECTION, HeaderValue::from_static("close"));
            }
            answer
        }))
    }
}

impl From<hyper::Error> for Failure {
    fn from(error: hyper::Error) -> Self {
        Self::Unreachable(error.to_string())
    }
}

fn max_header_list() -> u32 {
    MAX_HEAD.try_into().unwrap_or(u32::MAX)
}

/// The one host that a request names, in its target or its `Host`.
fn claimed_host(request: &Request<Incoming>) -> Result<Option<Peer>, Refusal> {
    const MALFORMED: Refusal = Refusal::Malformed("the request does not name one valid host");
    let in_headers: Vec<_> =
        request.headers().get_all(header::HOST).iter().map(|host| host.to_str().ok()).collect();
    if in_headers.len() > 1 {
        return Err(MALFORMED);
    }
    let in_target = request.uri().authority().map(|authority| Some(authority.as_str()));
    let mut claimed = None;
    for text in in_target.into_iter().chain(in_headers) {
        let (host, _) = text.and_then(|text| Peer::with_port(text).ok()).ok_or(MALFORMED)?;
        if *claimed.get_or_insert_with(|| host.clone()) != host {
            return Err(Refusal::OtherName(host.to_string()));
        }
    }
    Ok(claimed)
}

/// Returns whether the request asks for another protocol. An offer of HTTP/2 or TLS is dropped, as a
/// server may drop it: further requests would follow unchecked.
fn keep_upgrade(request: &mut Request<Incoming>) -> bool {
    let headers = request.headers_mut();
    let hides_requests = |offer: &HeaderValue| {
        let offer = String::from_utf8_lossy(offer.as_bytes()).to_ascii_lowercase();
        ["h2", "http/", "tls/"].iter().any(|protocol| offer.contains(protocol))
    };
    if headers.get_all(header::UPGRADE).iter().any(hides_requests) {
        for name in ["upgrade", "http2-settings", "connection"] {
            headers.remove(name);
        }
    }
    headers.contains_key(header::UPGRADE)
}

/// Gives an HTTP/1 request the form of target that a server, or a proxy, expects.
fn address_request(
    request: &mut Request<Incoming>,
    proxy: Option<&Forwarding>,
) -> Result<(), Refusal> {
    const MALFORMED: Refusal = Refusal::Malformed("the request's target is malformed");
    let Some(path) = request.uri().path_and_query().filter(|_| request.method() != Method::CONNECT)
    else {
        // A proxy would open that tunnel itself, to a port that nobody has checked.
        return proxy.map_or(Ok(()), |_| Err(MALFORMED));
    };
    let target = Uri::builder().path_and_query(path.clone());
    let target = match proxy {
        Some(proxy) => target.scheme("http").authority(proxy.authority.trim_end_matches(":80")),
        None => target,
    };
    *request.uri_mut() = target.build().map_err(|_| MALFORMED)?;
    if let Some(credentials) = proxy.and_then(|proxy| proxy.credentials.clone()) {
        request.headers_mut().insert(header::PROXY_AUTHORIZATION, credentials);
    }
    Ok(())
}

async fn tunnel(connection: Rc<Connection>, record: Record, client: OnUpgrade, server: OnUpgrade) {
    if let Ok((client, server)) = tokio::try_join!(client, server) {
        // Either end hears of an error by the close.
        let _ = Meter::new(connection.context, record)
            .relay(&mut TokioIo::new(client), &mut TokioIo::new(server))
            .await;
    }
}

/// Serves the client until it leaves. With `keeps_alive` off, for one request.
pub(super) async fn serve(session: Session, client: impl Stream, keeps_alive: bool) {
    let client = frugal(client, &session.connection.context.slots);
    let session = Rc::new(session);
    let service = service_fn(|request| Box::pin(Rc::clone(&session).answer(request)));
    let served = if session.version == Version::One {
        let (reader, writer) = tokio::io::split(client);
        let mut builder = server::http1::Builder::new();
        builder.timer(TokioTimer::new()).header_read_timeout(HEAD_TIME_LIMIT);
        builder.max_buf_size(MAX_HEAD).max_headers(MAX_HEADERS);
        builder
            .preserve_header_case(true)
            .auto_date_header(false)
            .half_close(true)
            .keep_alive(keeps_alive);
        let client = TokioIo::new(tokio::io::join(session.ambiguity.watch(reader), writer));
        builder.serve_connection(client, service).with_upgrades().await
    } else {
        let mut builder = server::http2::Builder::new(OnThisThread);
        builder.max_concurrent_streams(MAX_STREAMS).max_header_list_size(max_header_list());
        builder.max_send_buf_size(MAX_HEAD).auto_date_header(false);
        Box::pin(builder.serve_connection(TokioIo::new(client), service)).await
    };
    // hyper has answered these itself.
    if served.is_err_and(|error| error.is_parse()) {
        session
            .connection
            .report(&Refusal::Malformed("a request is malformed or too large").into());
    }
}
