// The open conversation: which turns it has, and how each is kept up to date.

import { get, path, pause, stream } from "./api.js";
import { changed, refresh, state } from "./state.js";
import { Turn } from "./turn.js";

const PAGE = 10;
const MAX_CATCH_UP = 100;
const RETRY_MS = 700;

export class Conversation {
  turns = [];
  loaded = false;
  /** Why it cannot be shown. */
  problem = null;
  /** The cursor of the page before the oldest turn shown. */
  earlier = null;
  /** Null until it is known, and for a sub-agent's turn. */
  title = null;
  /** It has been deleted, or never was. */
  gone = false;
  /** It shows only the turn that a link named, which is an early one. */
  isExcerpt = false;
  scrolledToWanted = false;
  /** It was opened under the last key. If this one may not see it, a new one opens instead. */
  handedOver = false;
  #following = null;
  #closed = false;

  /** With a `turn` and no `name`, it is that turn's. With neither, it is new. */
  constructor({ principal = null, name = null, turn = null }) {
    Object.assign(this, { principal, name, wanted: turn });
    this.loaded = !name && !turn;
  }

  /** The turn that Stop and steering act on. */
  get active() {
    return this.turns.find((turn) => !turn.ended);
  }

  /** A sub-agent's turn is shown alone. This is the call that started it. */
  get parentCall() {
    return this.turns[0]?.detail?.parent_id ?? null;
  }

  close() {
    this.#closed = true;
    this.follow();
  }

  async sync() {
    try {
      await this.#list();
      this.problem = null;
    } catch (error) {
      if (error.transient || error.status === 401) throw error;
      this.problem = error.message;
    }
    if (this.handedOver && this.problem && !this.#closed) location.replace("#");
    this.handedOver = false;
    // One at a time: a browser has six connections to a server, and Stop needs one to be free.
    for (const turn of this.turns.toReversed()) {
      if (!turn.settled && !turn.starting && !this.#closed) await this.#update(turn);
    }
    this.loaded = true;
    this.follow();
  }

  async loadEarlier() {
    const page = await this.#page(this.earlier);
    for (const summary of page.data) this.#add(summary);
    this.earlier = page.next;
    refresh();
  }

  /** Stream the active turn, and only that, and only while somebody can see it. */
  follow() {
    const unseen = this.#closed || document.hidden || this.active?.starting;
    const turn = unseen ? undefined : this.active;
    if (this.#following?.turn === turn) return;
    this.#following?.abort.abort();
    this.#following = turn ? { turn, abort: new AbortController() } : null;
    if (turn) this.#stream(turn, this.#following.abort.signal);
  }

  async #list() {
    let linked = null;
    if (this.wanted && (!this.loaded || this.problem)) {
      linked = await get(path`v1/turns/${this.wanted}`, { principal: this.principal });
      this.principal = linked.principal;
      this.name = linked.parent_id ? null : linked.conversation;
    }
    if (this.name && !this.isExcerpt) {
      this.principal ??= state.me.principal;
      await this.#listLatest();
    }
    if (linked && !this.turns.some((turn) => turn.id === linked.id)) {
      [this.turns, this.earlier, this.isExcerpt] = [[], null, Boolean(this.name)];
      this.#add(linked);
    }
    if (this.name && this.turns.some((turn) => turn.listed)) await this.#readTitle();
  }

  /** Read back to a turn that is already here and unchanged, so that no gap is left. */
  async #listLatest() {
    const stored = this.turns.filter((turn) => !turn.starting);
    const known = new Map(stored.filter((turn) => turn.listed).map((turn) => [turn.id, turn]));
    const joins = (summary) => known.get(summary.id)?.rewound === summary.rewound;
    const listed = [];
    let next = null;
    do {
      const page = await this.#page(next);
      listed.push(...page.data);
      next = page.next;
    } while (next !== null && known.size && !listed.some(joins) && listed.length < MAX_CATCH_UP);
    if (!listed.some(({ id }) => known.has(id))) {
      const lost = stored.filter((turn) => !listed.some(({ id }) => id === turn.id));
      this.turns = this.turns.filter((turn) => !lost.includes(turn));
      this.earlier = next;
      if (next === null && (lost.length || (!this.loaded && !listed.length))) this.gone = true;
    }
    for (const summary of listed) this.#add(summary);
  }

  #page(before) {
    const query = { principal: this.principal, conversation: this.name, limit: PAGE, before };
    return get("v1/turns", query);
  }

  async #readTitle() {
    const query = { principal: this.principal, conversation: this.name };
    try {
      this.title = (await get("v1/conversations/summary", query)).title;
    } catch (error) {
      if (error.status !== 404) throw error;
      if (this.isExcerpt) [this.turns, this.gone] = [[], true];
    }
  }

  #add(summary) {
    let turn = this.turns.find(({ id }) => id === summary.id);
    if (!turn) this.turns.push((turn = new Turn(summary)));
    const rewound = turn.rewound || summary.rewound; // A listing may be older than a rewind.
    Object.assign(turn, { starting: false, listed: true, rewound, createdAt: summary.created_at });
    this.turns.sort((a, b) => a.createdAt - b.createdAt);
  }

  async #update(turn) {
    const query = { principal: turn.principal };
    try {
      const detail = await get(path`v1/turns/${turn.id}`, query);
      // A stream closes with its turn, so late endings come from the log. So does an end that the
      // stream has yet to bring, or the turn would be shown as ended and still be steered.
      const ended = turn.ended || detail.ended_at;
      const streamed = this.#following?.turn === turn && !turn.cutOff && !ended;
      if (detail.seq > turn.seq && !streamed && (detail.ended_at || !turn.draft)) {
        const log = await get(path`v1/turns/${turn.id}/log`, { ...query, after: turn.seq });
        this.#catchUp(turn, log.data);
      }
      if (detail.seq >= (turn.detail?.seq ?? 0)) turn.detail = detail;
    } catch (error) {
      if (error.status !== 404) throw error;
      this.turns = this.turns.filter((each) => each !== turn);
      this.gone = true;
    }
    changed();
  }

  /** This moves the turn's cursor, so a stream opened at the old one would repeat text. */
  #catchUp(turn, events) {
    if (!events.some((event) => event.seq > turn.seq)) return;
    if (this.#following?.turn === turn) {
      this.#following.abort.abort();
      this.#following = null;
    }
    for (const event of events) turn.apply(event, String(event.seq));
    if (turn.draft) Object.assign(turn.draft, { text: "", reasoning: "" });
  }

  async #stream(turn, signal) {
    while (!signal.aborted && !turn.ended) {
      const reading = stream(
        path`v1/turns/${turn.id}/events`,
        { principal: turn.principal },
        {
          lastId: turn.cursor,
          signal,
          onOpen: () => (turn.cutOff = false),
          onEvent(event, id) {
            turn.apply(event, id);
            if (event.seq) refresh();
            changed();
          },
        },
      );
      await reading.catch(() => {}); // Whatever the cause, the overview will meet it and name it.
      turn.cutOff = !turn.ended && !signal.aborted;
      changed();
      if (turn.cutOff) await pause(RETRY_MS);
    }
  }
}
