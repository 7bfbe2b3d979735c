"""Which KV pages are free, and which hold a known prefix. Slots of recurrent state are kept the same way."""

from array import array
from collections import OrderedDict
from hashlib import blake2b


def page_digest(before: bytes, tokens: list[int]) -> bytes:
    """Names a page by its tokens and all that came before them."""
    return blake2b(before + array("i", tokens).tobytes(), digest_size=16).digest()


class PrefixIndex:
    """Finds full pages by their digest."""

    def __init__(self) -> None:
        self._pages: dict[bytes, int] = {}
        self._digests: dict[int, bytes] = {}

    def __contains__(self, page: int) -> bool:
        return page in self._digests

    def find(self, digest: bytes) -> int | None:
        return self._pages.get(digest)

    def add(self, digest: bytes, page: int) -> None:
        """Of two pages with the same content, the first is kept."""
        if digest not in self._pages:
            self._pages[digest] = page
            self._digests[page] = digest

    def forget(self, page: int) -> None:
        del self._pages[self._digests.pop(page)]


class PagePool:
    """Counts each page's users. A page is in use, cached (unused, but still indexed) or blank.

    `take` and `share` each add a user, and `release` removes one. Cached pages count as free: when no blank
    page is left, `take` evicts the one that was released longest ago.
    """

    def __init__(self, total: int, index: PrefixIndex) -> None:
        self.total = total
        self.evictions = 0
        self._index = index
        self._users = [0] * total
        self._blank = list(reversed(range(total)))  # a stack, so that memory never needed is never touched
        self._cached: OrderedDict[int, None] = OrderedDict()  # least recently used first

    @property
    def cached(self) -> int:
        return len(self._cached)

    @property
    def free(self) -> int:
        return len(self._blank) + len(self._cached)

    @property
    def used(self) -> int:
        return self.total - self.free

    def users(self, page: int) -> int:
        return self._users[page]

    def take(self) -> int:
        """A page for the caller alone. One must be free."""
        if self._blank:
            page = self._blank.pop()
        else:
            page, _ = self._cached.popitem(last=False)
            self._index.forget(page)
            self.evictions += 1
        self._users[page] = 1
        return page

    def discard(self, page: int) -> None:
        """Blank a page that only the cache holds."""
        if page in self._cached:
            del self._cached[page]
            self._index.forget(page)
            self._blank.append(page)

    def share(self, page: int) -> None:
        """Add a user to a page that is in use or cached."""
        self._cached.pop(page, None)
        self._users[page] += 1

    def release(self, pages: list[int]) -> None:
        # Last page first, so that a prefix is evicted from its end.
        for page in reversed(pages):
            self._users[page] -= 1
            if self._users[page]:
                continue
            if page in self._index:
                self._cached[page] = None
            else:
                self._blank.append(page)
