// Requests to `twopfl label`, and the images that are kept ready.

const KEPT = 8;
const images = new Map(); // Promises by file, the least recently wanted first.

async function request(address, options) {
  const response = await fetch(address, options).catch(() => {
    throw new Error("`twopfl label` has stopped. Start it again, and open its new address.");
  });
  if (!response.ok) throw new Error(await response.text());
  return response;
}

export async function getState() {
  return (await request("state")).json();
}

export async function getSuggestion(file) {
  return (await request(`suggestion?${new URLSearchParams({ file })}`)).json();
}

// Returns the new state, once the answer is on disk.
export async function postAnswer(file, label, was) {
  const body = JSON.stringify({ file, label, was });
  const headers = { "Content-Type": "application/json" };
  return (await request("answer", { method: "POST", headers, body })).json();
}

export function getImage(file) {
  const image = images.get(file) ?? load(file);
  images.delete(file);
  images.set(file, image);
  if (images.size > KEPT) {
    const [[oldest, dropped]] = images;
    images.delete(oldest);
    dropped.then(({ src }) => URL.revokeObjectURL(src)).catch(() => {});
  }
  return image;
}

async function load(file) {
  try {
    const response = await request(`image?${new URLSearchParams({ file })}`);
    const image = new Image();
    image.alt = file;
    image.src = URL.createObjectURL(await response.blob());
    await new Promise((resolve, reject) => {
      image.onload = resolve;
      image.onerror = () => reject(new Error(`${file} is too large for this browser.`));
    });
    return image;
  } catch (error) {
    images.delete(file); // It may have been repaired by the next visit.
    throw error;
  }
}
