use std::net::SocketAddr;

use bytes::Bytes;
use h2::client::{ResponseFuture, SendRequest};
use h2::{Reason, SendStream};
use tokio::net::TcpStream;
use tokio::runtime::{Builder, Handle, Runtime};

use crate::{Headers, PATIENCE, Request, Response};

/// A cleartext HTTP/2 connection. Dropping it closes the connection.
pub struct Http2 {
    sender: SendRequest<Bytes>,
    runtime: Runtime,
}

impl Http2 {
    pub fn open(server: SocketAddr) -> Self {
        Self::try_open(server).unwrap()
    }

    pub fn try_open(server: SocketAddr) -> Result<Self, h2::Error> {
        let mut builder = Builder::new_multi_thread();
        let runtime = builder.worker_threads(1).enable_all().build().unwrap();
        let (sender, connection) = finish(runtime.handle(), async {
            let socket = TcpStream::connect(server).await.unwrap();
            socket.set_nodelay(true).unwrap();
            h2::client::handshake(socket).await
        })?;
        runtime.spawn(connection);
        Ok(Self { sender, runtime })
    }

    pub fn send(&self, request: impl Into<Request>) -> Response {
        self.begin(request).response()
    }

    /// Opens a stream without waiting for the answer.
    pub fn begin(&self, request: impl Into<Request>) -> Stream {
        self.try_begin(request).unwrap()
    }

    pub fn try_begin(&self, request: impl Into<Request>) -> Result<Stream, h2::Error> {
        let request = request.into();
        let mut head = http::Request::builder()
            .method(request.method.as_str())
            .uri(format!("http://localhost{}", request.path));
        for (name, value) in &request.headers.0 {
            head = head.header(name, value);
        }
        let runtime = self.runtime.handle().clone();
        let mut sender = finish(&runtime, self.sender.clone().ready())?;
        let (answer, mut upload) =
            sender.send_request(head.body(()).unwrap(), request.body.is_none())?;
        if let Some(body) = request.body {
            // The server may have answered and closed the stream already.
            let _ = upload.send_data(body.into(), true);
        }
        Ok(Stream {
            answer,
            upload,
            runtime,
        })
    }
}

/// One request in flight on an [`Http2`] connection.
pub struct Stream {
    answer: ResponseFuture,
    upload: SendStream<Bytes>,
    runtime: Handle,
}

impl Stream {
    pub fn response(self) -> Response {
        self.try_response().unwrap()
    }

    pub fn try_response(self) -> Result<Response, h2::Error> {
        Ok(self.response_and_frames()?.0)
    }

    /// A response that must be one HEADERS frame and nothing more, as gRPC's "trailers-only" is.
    pub fn headers_only_response(self) -> Response {
        let (response, more_frames) = self.response_and_frames().unwrap();
        assert!(!more_frames, "frames followed the headers: {response:?}");
        response
    }

    pub fn reset(mut self) {
        self.upload.send_reset(Reason::CANCEL);
    }

    fn response_and_frames(self) -> Result<(Response, bool), h2::Error> {
        finish(&self.runtime, async {
            let (head, mut download) = self.answer.await?.into_parts();
            let (mut body, mut more_frames) = (Vec::new(), false);
            // nginx resets a stream that it has answered before the request body ended.
            let is_whole = |error: &h2::Error| error.reason() == Some(Reason::NO_ERROR);
            while let Some(data) = download.data().await {
                if data.as_ref().is_err_and(is_whole) {
                    break;
                }
                let data = data?;
                let _ = download.flow_control().release_capacity(data.len());
                body.extend(data);
                more_frames = true;
            }
            more_frames |= matches!(download.trailers().await, Ok(Some(_)));
            let fields = head.headers.iter();
            let response = Response {
                status: head.status.as_u16(),
                headers: Headers::from_fields(
                    fields.map(|(name, value)| (name.as_str(), value.as_bytes())),
                ),
                body,
            };
            Ok((response, more_frames))
        })
    }
}

fn finish<T>(runtime: &Handle, work: impl Future<Output = T>) -> T {
    runtime
        .block_on(async { tokio::time::timeout(PATIENCE, work).await })
        .expect("gave up waiting for HTTP/2")
}
