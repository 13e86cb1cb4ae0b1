// The image picker of controls.py. Gradio runs this once for each picker, with its `element` and its `props`.
// Each file is uploaded by itself. `props.value` lists the images that the server accepted, as JSON.

const picker = element.querySelector(".picker");
const part = (name) => picker.querySelector(`.${name}`);
const paints = picker.classList.contains("paints");
const BRUSHES_PER_SIDE = 12;

let images = [];
let uploads = Promise.resolve(); // one after another, so that the images keep their order

function publish() {
  props.value = JSON.stringify(images);
}

function showProblem(text) {
  const line = document.createElement("p");
  line.className = "caution";
  line.setAttribute("role", "alert");
  line.textContent = text;
  part("problems").append(line);
}

// Adding images

function addFiles(fileList) {
  const files = Array.from(fileList).slice(0, paints ? 1 : undefined);
  if (files.length === 0) return;
  part("problems").replaceChildren();
  uploads = uploads.then(async () => {
    for (const file of files) {
      part("progress").textContent = `Uploading ${file.name}`;
      try {
        await addFile(file);
      } catch (error) {
        showProblem(error.message.includes(file.name) ? error.message : `${file.name}: ${error.message}`);
      }
    }
    part("progress").textContent = "";
    publish();
  });
}

async function addFile(file) {
  const query = new URLSearchParams({ name: file.name, model_view: paints });
  // The page's own address may hold a password, which `fetch` refuses.
  const url = new URL(`uploads?${query}`, location.origin + location.pathname);
  const response = await fetch(url, { method: "POST", body: file });
  const reply = await response.json().catch(() => ({ error: `the server answered with status ${response.status}` }));
  if (!response.ok) throw new Error(reply.error);

  const image = { id: reply.id, name: file.name };
  const preview = new Image();
  preview.src = reply.preview;
  preview.alt = file.name;
  await preview.decode();
  if (paints) {
    images = [image];
    showCanvas(image, preview);
  } else {
    images.push(image);
    showThumbnail(image, preview);
  }
}

function showThumbnail(image, preview) {
  const item = document.createElement("li");
  const remove = document.createElement("button");
  remove.textContent = "×";
  remove.setAttribute("aria-label", `Remove ${image.name}`);
  remove.onclick = () => {
    images = images.filter((other) => other !== image);
    item.remove();
    publish();
  };
  item.title = image.name;
  item.append(preview, remove);
  part("thumbnails").append(item);
}

const fileInput = picker.querySelector("input");
fileInput.onchange = () => {
  addFiles(fileInput.files);
  fileInput.value = ""; // or choosing the same file again would be no change
};
part("choose").onclick = () => fileInput.click();

// The whole page takes drops and pastes, or the browser would leave it to show the file.
// They go to the picker that they land on, or else to the first one in sight.
function isTarget(event) {
  const inSight = Array.from(document.querySelectorAll(".picker")).find((other) => other.offsetParent !== null);
  return picker === (event.target.closest?.(".picker") ?? inSight);
}
document.addEventListener("dragover", (event) => event.preventDefault());
document.addEventListener("drop", (event) => {
  event.preventDefault();
  if (isTarget(event)) addFiles(event.dataTransfer.files);
});
document.addEventListener("paste", (event) => {
  if (isTarget(event)) addFiles(event.clipboardData.files);
});

// The camera. Browsers offer it only on localhost and over HTTPS; a phone's file dialog has its own.

const video = picker.querySelector("video");
let numPhotos = 0;
part("camera").hidden = !navigator.mediaDevices;
part("camera").onclick = async () => {
  if (video.srcObject) {
    takePhoto();
    return;
  }
  try {
    video.srcObject = await navigator.mediaDevices.getUserMedia({ video: { facingMode: "environment" } });
    await video.play();
  } catch (error) {
    showProblem(`The camera did not start: ${error.message}`);
    return;
  }
  video.hidden = false;
  part("camera").textContent = "Take the photo";
};

function takePhoto() {
  const canvas = document.createElement("canvas");
  canvas.width = video.videoWidth;
  canvas.height = video.videoHeight;
  canvas.getContext("2d").drawImage(video, 0, 0);
  numPhotos += 1;
  canvas.toBlob((blob) => addFiles([new File([blob], `camera-${numPhotos}.png`)]));
  for (const track of video.srcObject.getTracks()) track.stop();
  video.srcObject = null;
  video.hidden = true;
  part("camera").textContent = "Use the camera";
}

// Painting. The canvas has the model's own pixels, so what is painted is exactly what is filled in.

function showCanvas(image, preview) {
  const canvas = picker.querySelector("canvas");
  const { naturalWidth: width, naturalHeight: height } = preview;
  const brush = Math.max(1, Math.round(Math.min(width, height) / BRUSHES_PER_SIDE));
  const painted = new Uint8Array(width * height);
  const context = canvas.getContext("2d");
  let lastPoint = null;

  function clear() {
    painted.fill(0);
    context.drawImage(preview, 0, 0);
    image.painted = "";
  }

  function dab(x, y) {
    const left = Math.round(x - brush / 2);
    const top = Math.round(y - brush / 2);
    context.fillRect(left, top, brush, brush);
    for (let row = Math.max(0, top); row < Math.min(height, top + brush); row++) {
      for (let column = Math.max(0, left); column < Math.min(width, left + brush); column++) {
        painted[row * width + column] = 1;
      }
    }
  }

  function strokeTo(event) {
    const box = canvas.getBoundingClientRect();
    const x = ((event.clientX - box.left) / box.width) * width;
    const y = ((event.clientY - box.top) / box.height) * height;
    const from = lastPoint ?? { x, y };
    const numSteps = Math.max(1, Math.ceil(2 * Math.hypot(x - from.x, y - from.y)));
    for (let step = 1; step <= numSteps; step++) {
      dab(from.x + ((x - from.x) * step) / numSteps, from.y + ((y - from.y) * step) / numSteps);
    }
    lastPoint = { x, y };
  }

  canvas.width = width;
  canvas.height = height;
  context.fillStyle = "#ff00ff";
  clear();
  canvas.onpointerdown = (event) => {
    canvas.setPointerCapture(event.pointerId);
    strokeTo(event);
  };
  canvas.onpointermove = (event) => {
    if (lastPoint) strokeTo(event);
  };
  canvas.onpointerup = canvas.onpointercancel = () => {
    lastPoint = null;
    image.painted = painted.join("");
    publish();
  };
  part("erase").onclick = () => {
    clear();
    publish();
  };
  part("painting").hidden = false;
}
