//! Reads a conversation's images. A user cannot edit the history, so a bad image there becomes a note; a new one is refused.

use std::sync::Arc;

use anyhow::anyhow;

use super::image_parts::TOO_MUCH_DATA;
use super::rejection::Rejection;
use super::shedding::SHED;
use crate::chat::{ImagePart, Message, Role};
use crate::images::{Image, Reader};

/// In one prompt.
pub const MOST_IMAGES: usize = 64;
/// Beyond that, the oldest become notes so many at a time, so that most turns still find their start in the cache.
const DROPPED_TOGETHER: usize = 16;

const UNREADABLE: &str = "[An image was here, which could not be read.]";

/// What [`read`] made of a conversation's images.
#[derive(Default)]
pub struct Images {
    /// Those that stay in the messages, in order.
    pub seen: Vec<Image>,
    /// The fields of those that became notes.
    pub unseen: Vec<String>,
}

fn refusal(part: &ImagePart, cause: anyhow::Error) -> Rejection {
    Rejection::BadImage { field: part.field.clone(), cause }
}

fn file_of(part: &ImagePart) -> anyhow::Result<&Arc<[u8]>> {
    part.file.as_ref().map_err(|cause| anyhow!(*cause))
}

/// No image is decoded unless all new ones have sound headers, and all together take at most `most_tokens`.
pub fn read(messages: &mut [Message], reader: &Arc<Reader>, most_tokens: usize) -> Result<Images, Rejection> {
    // Whatever a user has spoken after is history too, or one refused result would end an agent's session for good.
    // A last message of the assistant's is the start of the reply.
    let asked = &messages[..messages.len() - usize::from(messages.last().is_some_and(|it| it.role == Role::Assistant))];
    let first_new = asked.iter().rposition(|message| message.role != Role::Tool && message.role != Role::System);
    let first_new = first_new.map_or(0, |last| last + usize::from(messages[last].role == Role::Assistant));
    let count = |messages: &[Message]| messages.iter().map(|message| message.images.len()).sum::<usize>();
    let (old, all) = (count(&messages[..first_new]), count(messages));
    let dropped = all.saturating_sub(MOST_IMAGES).next_multiple_of(DROPPED_TOGETHER).min(old);

    let parts = || messages.iter().flat_map(|message| &message.images).enumerate().skip(dropped);
    if let Some((_, part)) = parts().nth(MOST_IMAGES) {
        return Err(refusal(part, anyhow!("a prompt may have {MOST_IMAGES} images, and this turn has {}", all - old)));
    }
    let mut tokens = 0;
    for (index, part) in parts() {
        match file_of(part).and_then(|file| reader.grid(file)) {
            Ok(grid) => tokens += grid.tokens(),
            Err(cause) if index >= old => return Err(refusal(part, cause)),
            Err(_) => {}
        }
    }
    if tokens > most_tokens {
        return Err(Rejection::TooLong { tokens, is_counted: false });
    }
    let (mut seen, mut notes) = (Vec::new(), vec![Some(SHED); dropped]);
    for (index, part) in parts() {
        let image = file_of(part).and_then(|file| reader.read(file.clone()));
        notes.push(image.is_err().then_some(if part.file == Err(TOO_MUCH_DATA) { SHED } else { UNREADABLE }));
        match image {
            Ok(image) => seen.push(image),
            Err(cause) if index >= old => return Err(refusal(part, cause)),
            Err(_) => {}
        }
    }
    let noted = messages.iter().flat_map(|message| &message.images).zip(&notes).filter(|(_, note)| note.is_some());
    let (unseen, mut notes) = (Vec::from_iter(noted.map(|(part, _)| part.field.clone())), notes.into_iter());
    messages.iter_mut().for_each(|message| message.replace_images(|| notes.next().flatten()));
    Ok(Images { seen, unseen })
}
