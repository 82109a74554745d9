//! A request's job in the engine, and the memory that goes with it.

use std::sync::Arc;
use std::task::{Context, Poll};
use std::time::Duration;

use axum::body::{Body, Bytes};
use axum::http::header;
use axum::response::{IntoResponse, Response};
use futures_util::stream;
use tokio::sync::mpsc::UnboundedReceiver;

use super::budget::{Lease, piece_bytes};
use super::intake::Share;
use crate::images::PlacedImage;
use crate::session::{Engine, Event, Job, Refusal};

/// A job that has been submitted. Dropping it cancels the job.
pub struct Running {
    /// `None` only while this is being dropped.
    events: Option<UnboundedReceiver<Event>>,
    share: Arc<Share>,
}

impl Share {
    /// A job holds its images' files. This must come before [`Share::keep_for`].
    pub fn keep_images(&mut self, images: &[PlacedImage]) {
        self.kept += images.iter().map(|placed| placed.image.file_bytes()).sum::<usize>();
    }

    /// Gives back what only preparation needed. `prompts` are those that are still to run.
    pub fn keep_for<'a>(&self, prompts: impl IntoIterator<Item = &'a Vec<u32>>) {
        let bytes = |prompt: &Vec<u32>| size_of_val(prompt) + prompt.capacity() * size_of::<u32>();
        self.lease.keep(self.kept + prompts.into_iter().map(bytes).sum::<usize>());
    }
}

impl Running {
    pub fn start(engine: &Engine, job: Job, share: Arc<Share>) -> Result<Self, Refusal> {
        Ok(Self { events: Some(engine.submit(job)?), share })
    }

    pub fn lease(&self) -> &Arc<Lease> {
        &self.share.lease
    }

    /// The job's next event, or `None` once the engine has stopped.
    pub async fn next(&mut self) -> Option<Event> {
        std::future::poll_fn(|context| self.poll_next(context)).await
    }

    pub fn poll_next(&mut self, context: &mut Context) -> Poll<Option<Event>> {
        self.events.as_mut().expect("it is not dropped").poll_recv(context)
    }
}

impl Drop for Running {
    /// The worker lets go of a cancelled job only after its present pass, and until then the job's memory is in use.
    fn drop(&mut self) {
        let Some(mut events) = self.events.take().filter(|events| events.sender_strong_count() > 0) else { return };
        events.close();
        let lease = self.share.lease.clone();
        tokio::spawn(async move {
            while events.sender_strong_count() > 0 {
                tokio::time::sleep(Duration::from_millis(20)).await;
            }
            drop((events, lease));
        });
    }
}

/// A reply of these pieces, which `lease` covers. From here on it holds only what the client has not yet taken.
pub fn respond<T: bytemuck::Pod + Send>(lease: &Arc<Lease>, kind: &'static str, pieces: Vec<Vec<T>>) -> Response {
    lease.keep(pieces.iter().map(piece_bytes).sum());
    let pieces: Vec<Bytes> = pieces.into_iter().map(|values| lease.piece(values)).collect();
    let length = pieces.iter().map(Bytes::len).sum::<usize>().to_string();
    let body = Body::from_stream(stream::iter(pieces.into_iter().map(Ok::<_, std::convert::Infallible>)));
    ([(header::CONTENT_TYPE, kind)], [(header::CONTENT_LENGTH, length)], body).into_response()
}
