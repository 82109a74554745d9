//! Which of the device's pages holds each page of the conversation cache. It touches no device.
//!
//! Where only some of the device's pages are in VRAM, running sequences take those over from idle conversations.

use strata_kernels::backend::Limits;

pub(super) struct PageTable {
    /// The device's pages below this number are in VRAM.
    resident: u32,
    /// The device's page for each of the cache's pages.
    device_pages: Vec<u32>,
    /// A page in RAM through which two others change places; none if all are in VRAM.
    spare: Option<u32>,
    /// The cache's pages of each running sequence.
    running: Vec<Vec<u32>>,
    /// When a sequence last left each of the cache's pages, by `clock`.
    left_at: Vec<u64>,
    clock: u64,
}

impl PageTable {
    pub fn new(limits: &Limits) -> Self {
        let mut device_pages = Vec::from_iter(0..limits.pages as u32);
        Self {
            resident: (limits.pages - limits.spilled_pages()) as u32,
            spare: device_pages.pop_if(|_| limits.spilled_pages() > 0),
            running: vec![Vec::new(); limits.sequences],
            left_at: vec![0; device_pages.len()],
            device_pages,
            clock: 0,
        }
    }

    /// How many pages the cache may hand out.
    pub fn pages(&self) -> usize {
        self.device_pages.len()
    }

    /// The device's page that holds the cache's `page`.
    pub fn of(&self, page: u32) -> u32 {
        self.device_pages[page as usize]
    }

    /// The device's pages of a sequence.
    pub fn of_sequence(&self, sequence: usize) -> Vec<u32> {
        self.running[sequence].iter().map(|&page| self.of(page)).collect()
    }

    /// Gives a sequence `pages`, of which the first `filled` hold something. Returns the device's copies to make, from
    /// and to, in order. Any running sequence's table may have changed if there are some.
    pub fn assign(
        &mut self,
        sequence: usize,
        pages: &[u32],
        filled: usize,
        is_held: impl Fn(u32) -> bool,
    ) -> Vec<(u32, u32)> {
        pages.clone_into(&mut self.running[sequence]);
        let Some(mut spare) = self.spare else { return Vec::new() };
        let (mut vacating, mut copies) = (self.idle_in_vram(&is_held), Vec::new());
        for (owner, table) in self.running.iter().enumerate() {
            for (index, &page) in table.iter().enumerate() {
                let in_ram = self.device_pages[page as usize];
                let Some(idle) = vacating.pop_if(|_| in_ram >= self.resident) else { continue };
                let in_vram = self.device_pages[idle as usize];
                copies.extend(is_held(idle).then_some((in_vram, spare)));
                copies.extend((owner != sequence || index < filled).then_some((in_ram, in_vram)));
                (self.device_pages[idle as usize], self.device_pages[page as usize], spare) = (spare, in_vram, in_ram);
            }
        }
        self.spare = Some(spare);
        copies
    }

    /// The pages in VRAM that no sequence runs on, to be vacated from the list's end: first those that nobody holds,
    /// then those that were left longest ago.
    fn idle_in_vram(&self, is_held: impl Fn(u32) -> bool) -> Vec<u32> {
        let mut is_idle = vec![true; self.pages()];
        self.running.iter().flatten().for_each(|&page| is_idle[page as usize] = false);
        let mut idle: Vec<u32> =
            (0..self.pages() as u32).filter(|&page| is_idle[page as usize] && self.of(page) < self.resident).collect();
        idle.sort_by_key(|&page| std::cmp::Reverse((is_held(page), self.left_at[page as usize])));
        idle
    }

    /// Takes a sequence's pages back. A conversation's end counts as left before its start, which others may share.
    pub fn release(&mut self, sequence: usize) {
        for page in self.running[sequence].drain(..).rev() {
            self.clock += 1;
            self.left_at[page as usize] = self.clock;
        }
    }
}

#[cfg(test)]
mod tests {
    use strata_kernels::backend::KvType;

    use super::*;

    fn page_table(pages: usize, resident: usize) -> PageTable {
        PageTable::new(&Limits {
            context: 1,
            chunk: 1,
            sequences: 3,
            checkpoints: 0,
            pages,
            kv: KvType::F16,
            resident_pages: Some(resident),
            spilled_checkpoints: 0,
            offload: None,
        })
    }

    #[test]
    fn a_side_request_borrows_the_end_of_an_idle_conversation_and_gives_it_back() {
        let mut page_table = page_table(7, 3);
        assert_eq!(page_table.assign(0, &[0, 1, 2], 0, |page| page < 3), []);
        page_table.release(0);
        assert_eq!(page_table.assign(0, &[3], 0, |page| page < 4), [(2, 6)]);
        assert_eq!(page_table.of_sequence(0), [2]);
        page_table.release(0);
        assert_eq!(page_table.assign(0, &[0, 1, 2], 3, |page| page < 4), [(2, 3), (6, 2)]);
        assert_eq!(page_table.of_sequence(0), [0, 1, 2]);
    }

    #[test]
    fn nothing_is_set_aside_where_all_is_in_vram() {
        assert_eq!([page_table(7, 7).pages(), page_table(7, 6).pages()], [7, 6]);
    }

    #[test]
    fn no_page_is_lost_and_no_running_one_stays_in_ram_while_vram_is_idle() {
        let mut random = fastrand::Rng::with_seed(1);
        for resident in [0, 1, 5, 19, 20] {
            let mut page_table = page_table(20, resident);
            let (mut device, mut contents, mut copied) = ([0; 20], vec![None; page_table.pages()], 0);
            let mut tables = vec![Vec::new(); 3];
            for _ in 0..2000 {
                let (sequence, page) = (random.usize(..3), random.u32(..page_table.pages() as u32));
                if tables[sequence].contains(&page) || tables[sequence].len() == 5 {
                    tables[sequence].clear();
                    page_table.release(sequence);
                    continue;
                }
                let blank = !tables.concat().contains(&page) && random.bool() || contents[page as usize].is_none();
                if blank {
                    contents[page as usize] = Some(random.u64(..));
                }
                tables[sequence].push(page);
                let filled = tables[sequence].len() - usize::from(blank);
                let before: Vec<_> = (0..3).map(|other| page_table.of_sequence(other)).collect();
                let copies =
                    page_table.assign(sequence, &tables[sequence], filled, |at| contents[at as usize].is_some());
                copies.iter().for_each(|&(from, to)| device[to as usize] = device[from as usize]);
                copied += copies.len();
                if blank {
                    device[page_table.of(page) as usize] = contents[page as usize].unwrap();
                }

                assert!(
                    !copies.is_empty()
                        || (0..3).all(|other| other == sequence || page_table.of_sequence(other) == before[other])
                );
                for (page, content) in (0..).zip(&contents) {
                    assert!(content.is_none_or(|content| device[page_table.of(page) as usize] == content));
                }
                let mut running: Vec<u32> = (0..3).flat_map(|sequence| page_table.of_sequence(sequence)).collect();
                running.sort_unstable();
                running.dedup();
                assert_eq!(running.partition_point(|&place| place < resident as u32), running.len().min(resident));

                let dropped = random.u32(..page_table.pages() as u32);
                contents[dropped as usize].take_if(|_| !tables.concat().contains(&dropped));
            }
            assert_eq!(copied > 0, (1..19).contains(&resident));
        }
    }
}
