// Makes the download button save a chapter's notebook. On a page that is opened from disk, a
// browser ignores a link's `download` attribute, and shows the notebook as text.

// Called by the script that scripts/site_data.py writes beside each notebook.
function saveNotebook(name, text) {
  const href = URL.createObjectURL(new Blob([text], { type: "application/x-ipynb+json" }));
  Object.assign(document.createElement("a"), { href, download: name }).click();
}

document.addEventListener("click", (event) => {
  const link = event.target.closest('a.btn-download-source-button[href$=".ipynb"]');
  if (link) {
    event.preventDefault();
    document.head.append(Object.assign(document.createElement("script"), { src: `${link.href}.js` }));
  }
});
