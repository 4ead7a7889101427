// Holds back a press of a button that reads an upload, until the file has arrived.
// Only the browser knows that one is on its way.
if (!window.tuneyardAwaitsUploads) {
  window.tuneyardAwaitsUploads = true;
  const shows = (part) => document.querySelector(`[data-testid=stFileChipIcon${part}]`);
  let chosenAt = 0;
  let waiting;
  // The spinner comes a moment after the file is chosen.
  const uploading = () => shows("Spinner") || Date.now() - chosenAt < 1000;
  const chosen = (event) => {
    if (event.target.closest("[data-testid=stFileUploader]")) chosenAt = Date.now();
  };
  const pressed = (event) => {
    const place = event.target.closest("button")?.closest("[class*=st-key-after-upload]");
    if (!place || !uploading()) return;
    event.stopPropagation();
    document.querySelector("[data-waiting]")?.removeAttribute("data-waiting");
    place.setAttribute("data-waiting", "");
    clearInterval(waiting);
    waiting = setInterval(() => {
      if (uploading()) return;
      clearInterval(waiting);
      place.removeAttribute("data-waiting");
      if (!shows("Error")) place.querySelector("button").click();
    }, 100);
  };
  addEventListener("change", chosen, true);
  addEventListener("drop", chosen, true);
  addEventListener("click", pressed, true);
}
