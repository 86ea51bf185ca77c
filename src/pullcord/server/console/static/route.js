// Which conversation is open. It is in the URL's fragment, so a reload or a link comes back to it.

import { Conversation } from "./conversation.js";
import { changed, refresh, state } from "./state.js";

/** `{principal, conversation}` or `{principal, turn}`. */
export const linkTo = (place) => `#${new URLSearchParams(place)}`;

export const linkToTurnOf = (principal, callId) =>
  linkTo({ principal, turn: callId.replace(/\.[^.]*$/, "") });

export function openFromUrl() {
  const place = new URLSearchParams(location.hash.slice(1));
  state.conversation?.close();
  state.conversation = new Conversation({
    principal: place.get("principal"),
    name: place.get("conversation"),
    turn: place.get("turn"),
  });
  state.pane = "chat";
  refresh();
  changed();
}

export function showPane(pane) {
  state.pane = pane;
  document.querySelector(".app").dataset.pane = pane; // Now, as what is hidden takes no focus.
  changed();
}
