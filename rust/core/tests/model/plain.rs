//! The cache again, as plainly as it can be written: lists, linear scans and no tree.

use std::collections::BTreeMap;

use kvtide_core::{AllocRequest, BlockHash, BlockId, Error, Result, Step};

#[derive(Clone)]
pub struct Request {
    pub blocks: Vec<Vec<BlockId>>,
    num_published: usize,
    num_reused: usize,
}

/// A group, and the hash at the end of the block.
type Key = (usize, BlockHash);

#[derive(Clone)]
pub struct PlainCache {
    num_blocks: usize,
    block_sizes: Vec<usize>,
    hash_block_size: usize,
    pub requests: BTreeMap<String, Request>,
    pub deferred: Vec<Request>,
    /// The next block to take is the last.
    pub empty: Vec<BlockId>,
    /// The next block to evict is the first.
    pub evictable: Vec<BlockId>,
    /// Oldest first.
    published: Vec<(Key, BlockId)>,
}

impl PlainCache {
    pub fn new(num_blocks: usize, block_sizes: &[usize], hash_block_size: usize) -> Self {
        Self {
            num_blocks,
            block_sizes: block_sizes.to_vec(),
            hash_block_size,
            requests: BTreeMap::new(),
            deferred: Vec::new(),
            empty: (1..num_blocks as BlockId).rev().collect(),
            evictable: Vec::new(),
            published: Vec::new(),
        }
    }

    pub fn lookup(&self, chain: &[BlockHash], max_tokens: usize) -> (usize, Vec<Vec<BlockId>>) {
        let find = |key: Key| Some(self.published.iter().find(|entry| entry.0 == key)?.1);
        let hit_of = |num_tokens: usize| {
            let groups = self.block_sizes.iter().enumerate().map(|(group, size)| {
                let keys = (0..num_tokens / size).map(|index| self.key(chain, group, index));
                keys.map(find).collect()
            });
            Some((num_tokens, groups.collect::<Option<_>>()?))
        };
        let lengths = 0..=max_tokens.min(chain.len() * self.hash_block_size);
        let mut aligned = lengths.rev().filter(|&length| self.is_aligned(length));
        aligned.find_map(hit_of).expect("the empty prefix is a hit")
    }

    /// Tries it on a copy, so that a refusal plainly changes nothing.
    pub fn allocate(
        &mut self,
        name: &str,
        asked: AllocRequest,
        chain: &[BlockHash],
    ) -> Result<Vec<Vec<BlockId>>> {
        let mut next = self.clone();
        let (wanted, (cached, blocks)) = (asked.num_reused, self.lookup(chain, asked.num_reused));
        if cached < wanted {
            return Err(Error::PrefixNotCached { wanted, cached });
        }
        next.evictable
            .retain(|block| !blocks.concat().contains(block));
        let mut request = next.requests.remove(name).unwrap_or(Request {
            blocks,
            num_published: cached,
            num_reused: cached,
        });

        let missing = |request: &Request, num_tokens: usize| -> Vec<usize> {
            let groups = self.block_sizes.iter().zip(&request.blocks);
            let each =
                groups.map(|(&size, held)| num_tokens.div_ceil(size).saturating_sub(held.len()));
            each.collect()
        };
        let Step { end, length, .. } = asked.step;
        let to_fit = missing(&request, if asked.must_fit { length } else { end });
        let revived = self.evictable.len() - next.evictable.len();
        let needed = revived + to_fit.iter().sum::<usize>() + asked.headroom;
        let available = self.empty.len() + self.evictable.len();
        if available < needed {
            return Err(Error::OutOfBlocks { needed, available });
        }

        let new_blocks: Vec<Vec<_>> = missing(&request, end)
            .into_iter()
            .map(|count| (0..count).map(|_| next.take()).collect())
            .collect();
        for (blocks, new) in request.blocks.iter_mut().zip(&new_blocks) {
            blocks.extend(new);
        }
        next.requests.insert(name.to_owned(), request);
        *self = next;
        Ok(new_blocks)
    }

    pub fn publish(&mut self, name: &str, num_tokens: usize, chain: &[BlockHash]) -> Result<()> {
        let mut request = self.request(name)?;
        let end = self.align_down(num_tokens.min(chain.len() * self.hash_block_size));
        for (group, size) in self.block_sizes.iter().enumerate() {
            for index in request.num_published / size..end / size {
                let entry = (self.key(chain, group, index), request.blocks[group][index]);
                self.published.push(entry);
            }
        }
        request.num_published = request.num_published.max(end);
        self.requests.insert(name.to_owned(), request);
        Ok(())
    }

    pub fn withdraw(&mut self, name: &str, num_written: usize) -> Result<()> {
        let mut request = self.request(name)?;
        let end = request.num_published;
        let start = self
            .align_down(num_written)
            .max(request.num_reused)
            .min(end);
        let groups = self.block_sizes.iter().zip(&request.blocks);
        let unwritten: Vec<_> = groups
            .flat_map(|(size, blocks)| blocks[start / size..end / size].to_vec())
            .collect();
        if let Some(&block) = unwritten.iter().find(|&&block| self.holders(block) > 1) {
            return Err(Error::BlockShared(block));
        }
        self.published.retain(|entry| !unwritten.contains(&entry.1));
        request.num_published = start;
        self.requests.insert(name.to_owned(), request);
        Ok(())
    }

    pub fn num_published(&self, name: &str) -> Result<usize> {
        let groups = self.block_sizes.iter().zip(self.request(name)?.blocks);
        let ends = groups.map(|(size, blocks)| {
            let last = (1..=blocks.len()).rfind(|&count| self.is_published(blocks[count - 1]));
            last.unwrap_or(0) * size
        });
        Ok(ends.min().unwrap())
    }

    pub fn defer_free(&mut self, name: &str) -> Result<()> {
        self.deferred.push(self.request(name)?);
        self.requests.remove(name);
        Ok(())
    }

    pub fn finish_free(&mut self, index: usize) {
        for blocks in self.deferred.remove(index).blocks {
            for &block in blocks.iter().rev() {
                match (self.holders(block), self.is_published(block)) {
                    (0, true) => self.evictable.push(block),
                    (0, false) => self.empty.push(block),
                    _ => {}
                }
            }
        }
    }

    pub fn evict(&mut self, ids: &[usize]) -> Result<()> {
        let num_blocks = self.num_blocks;
        if let Some(&id) = ids.iter().find(|&&id| id >= num_blocks) {
            return Err(Error::BlockOutOfRange { id, num_blocks });
        }
        ids.iter().for_each(|&id| self.forget(id as BlockId));
        Ok(())
    }

    pub fn reset(&mut self) -> Result<()> {
        match self.num_blocks - 1 - self.empty.len() - self.evictable.len() {
            0 => self
                .evictable
                .clone()
                .iter()
                .for_each(|&block| self.forget(block)),
            held => return Err(Error::BlocksInUse(held)),
        }
        Ok(())
    }

    fn take(&mut self) -> BlockId {
        if self.empty.is_empty() {
            self.forget(self.evictable[0]);
        }
        self.empty.pop().unwrap()
    }

    fn forget(&mut self, block: BlockId) {
        self.published.retain(|entry| entry.1 != block);
        self.empty
            .extend(self.evictable.extract_if(.., |it| *it == block));
    }

    fn is_published(&self, block: BlockId) -> bool {
        self.published.iter().any(|entry| entry.1 == block)
    }

    fn holders(&self, block: BlockId) -> usize {
        let requests = self.requests.values().chain(&self.deferred);
        requests
            .filter(|request| request.blocks.concat().contains(&block))
            .count()
    }

    fn request(&self, name: &str) -> Result<Request> {
        let unknown = || Error::UnknownRequest(name.to_owned());
        self.requests.get(name).cloned().ok_or_else(unknown)
    }

    fn key(&self, chain: &[BlockHash], group: usize, index: usize) -> Key {
        (
            group,
            chain[(index + 1) * self.block_sizes[group] / self.hash_block_size - 1],
        )
    }

    fn is_aligned(&self, num_tokens: usize) -> bool {
        self.block_sizes
            .iter()
            .all(|&size| num_tokens.is_multiple_of(size))
    }

    fn align_down(&self, num_tokens: usize) -> usize {
        (0..=num_tokens)
            .rfind(|&length| self.is_aligned(length))
            .unwrap()
    }
}
