// The graph on a canvas: drawing, moving the view, and choosing a node by pointer or by name.
(() => {
  const element = name => document.getElementById(name);
  const canvas = element("graph");
  const search = element("graph-search");
  const pen = canvas.getContext("2d");
  const { names, x, y, degrees, ends } = JSON.parse(element("graph-data").textContent);
  const lowerNames = names.map(name => name.toLowerCase());

  const MAX_ZOOM = 5000;
  const MAX_LABELS = 60;
  const REACH = { mouse: 12, other: 24 };  // pixels from a pointer to the node that it means
  const SLACK = 6;  // pixels that a tap may move
  const SHADES = Array.from({ length: 9 }, (_, n) => `hsl(${190 + 6 * n} 75% ${62 - 5 * n}%)`);

  const range = values => [values.reduce((a, b) => Math.min(a, b)), values.reduce((a, b) => Math.max(a, b))];
  const clamp = (value, low, high) => Math.min(Math.max(value, low), high);
  const [left, right] = range(x);
  const [top, bottom] = range(y);
  const view = { x: 0, y: 0, zoom: 1 };  // x and y are the graph's point in the middle of the canvas
  let chosen = -1;

  // The view

  function pixelsPerUnit() {
    const whole = Math.min(canvas.clientWidth / (right - left + 1), canvas.clientHeight / (bottom - top + 1));
    return 0.94 * whole * view.zoom;
  }

  function fromMiddle(event) {
    const box = canvas.getBoundingClientRect();
    return { x: event.clientX - box.left - box.width / 2, y: event.clientY - box.top - box.height / 2 };
  }

  function inGraph(pixel) {
    return { x: view.x + pixel.x / pixelsPerUnit(), y: view.y + pixel.y / pixelsPerUnit() };
  }

  // Set the zoom, and put a point of the graph under a pixel. The middle stays within the graph, so it cannot be lost.
  function show(point, zoom, pixel = { x: 0, y: 0 }) {
    view.zoom = clamp(zoom, 1, MAX_ZOOM);
    view.x = clamp(point.x - pixel.x / pixelsPerUnit(), left, right);
    view.y = clamp(point.y - pixel.y / pixelsPerUnit(), top, bottom);
    if (view.zoom === 1) Object.assign(view, { x: (left + right) / 2, y: (top + bottom) / 2 });
    canvas.style.touchAction = view.zoom === 1 ? "pan-y" : "none";  // with nothing to move, a finger scrolls the page
    redraw();
  }

  function zoomBy(factor, pixel = { x: 0, y: 0 }) {
    show(inGraph(pixel), view.zoom * factor, pixel);
  }

  // Drawing

  let isDue = false;
  function redraw() {
    if (!isDue) requestAnimationFrame(draw);
    isDue = true;
  }

  function draw() {
    isDue = false;
    const { clientWidth: width, clientHeight: height } = canvas;
    canvas.width = width * devicePixelRatio;
    canvas.height = height * devicePixelRatio;
    pen.scale(devicePixelRatio, devicePixelRatio);
    const scale = pixelsPerUnit();
    const at = node => [width / 2 + (x[node] - view.x) * scale, height / 2 + (y[node] - view.y) * scale];
    const isInView = names.map((_, node) =>
      2 * scale * Math.abs(x[node] - view.x) < width && 2 * scale * Math.abs(y[node] - view.y) < height);
    const inView = names.flatMap((_, node) => isInView[node] ? [node] : []);
    const crowding = Math.sqrt(inView.length + 1);
    const shade = node => SHADES[Math.round(8 * Math.log(1 + degrees[node]) / Math.log(2 + degrees.at(-1)))];

    drawEdges(at, node => isInView[node], `rgb(90 90 90 / ${Math.min(5 / crowding, 0.3)})`);
    for (const node of inView) drawDot(at(node), clamp(110 / crowding, 0.6, 4), shade(node));
    if (inView.length <= MAX_LABELS) for (const node of inView) drawLabel(at(node), names[node], "#555");
    if (chosen >= 0) {
      drawEdges(at, node => node === chosen, "#d55e00");
      drawDot(at(chosen), 5, "#d55e00");
      drawLabel(at(chosen), names[chosen], "#1c1c1c");
    }
  }

  function drawEdges(at, isWanted, colour) {
    Object.assign(pen, { strokeStyle: colour, lineWidth: 1 });
    for (let start = 0; start < ends.length; start += 1000) {  // one long path is slow to stroke
      pen.beginPath();
      for (let n = start; n < Math.min(start + 1000, ends.length); n += 2) {
        if (!isWanted(ends[n]) && !isWanted(ends[n + 1])) continue;
        pen.moveTo(...at(ends[n]));
        pen.lineTo(...at(ends[n + 1]));
      }
      pen.stroke();
    }
  }

  function drawDot(place, radius, colour) {
    pen.fillStyle = colour;
    pen.beginPath();
    pen.arc(...place, radius, 0, 2 * Math.PI);
    pen.fill();
  }

  function drawLabel([across, down], text, colour) {
    const isOnTheRight = across > canvas.clientWidth / 2;
    Object.assign(pen, { font: "13px system-ui, sans-serif", lineWidth: 3, strokeStyle: "white", fillStyle: colour });
    pen.textAlign = isOnTheRight ? "right" : "left";
    const place = [across + (isOnTheRight ? -8 : 8), down + 4];
    pen.strokeText(text, ...place);
    pen.fillText(text, ...place);
  }

  // Choosing a node

  function choose(node, remark = "") {
    const edges = degrees[node] === 1 ? "1 edge" : `${degrees[node]} edges`;
    element("graph-status").textContent = node < 0 ? remark : `${names[node]}: ${edges}${remark}`;
    if (node !== chosen) redraw();
    chosen = node;
  }

  function chooseNear(event) {
    const point = inGraph(fromMiddle(event));
    let least = (REACH[event.pointerType] ?? REACH.other) / pixelsPerUnit();
    let nearest = -1;
    for (let node = 0; node < names.length; node++) {
      const distance = Math.hypot(x[node] - point.x, y[node] - point.y);
      if (distance <= least) [nearest, least] = [node, distance];
    }
    if (nearest >= 0) choose(nearest);
  }

  // The name as it was typed comes first, then that name in another case, and then the shortest that holds it.
  function matchesOf(typed) {
    const wanted = typed.toLowerCase();
    const nodes = wanted ? lowerNames.flatMap((name, node) => name.includes(wanted) ? [node] : []) : [];
    const differs = node => names[node] !== typed;
    return nodes.sort((one, other) => differs(one) - differs(other) || names[one].length - names[other].length);
  }

  function goToMatch(after) {
    const matches = matchesOf(search.value.trim());
    if (!matches.length) return choose(-1, search.value && "No node in the picture has this in its name.");
    const place = (matches.indexOf(after) + 1) % matches.length;
    const node = matches[place];
    choose(node, matches.length > 1 ? ` (match ${place + 1} of ${matches.length})` : "");
    show({ x: x[node], y: y[node] }, Math.max(view.zoom, Math.sqrt(names.length / MAX_LABELS)));
  }

  // Mouse, fingers and trackpad

  const pressed = new Map();  // the pixel of each pointer that is down
  let travelled = 0;

  // The middle of the pointers that are down, and how far apart the first two are.
  function grip() {
    const [one, other = one] = pressed.values();
    const spread = Math.hypot(one.x - other.x, one.y - other.y);
    return { x: (one.x + other.x) / 2, y: (one.y + other.y) / 2, spread };
  }

  canvas.onpointerdown = event => {
    if (event.button) return;
    canvas.setPointerCapture(event.pointerId);
    pressed.set(event.pointerId, fromMiddle(event));
    travelled = pressed.size > 1 ? Infinity : 0;
  };
  canvas.onpointermove = event => {
    if (!pressed.has(event.pointerId)) return chooseNear(event);
    const before = grip();
    pressed.set(event.pointerId, fromMiddle(event));
    const after = grip();
    travelled += Math.hypot(after.x - before.x, after.y - before.y);
    show(inGraph(before), view.zoom * (before.spread ? after.spread / before.spread : 1), after);
  };
  canvas.onpointerup = event => {
    if (pressed.delete(event.pointerId) && travelled < SLACK) chooseNear(event);
  };
  canvas.onpointercancel = event => pressed.delete(event.pointerId);
  canvas.ondblclick = event => zoomBy(2.5, fromMiddle(event));

  const on = (name, listener) => canvas.addEventListener(name, listener, { passive: false });
  on("touchmove", event => event.touches.length > 1 && event.cancelable && event.preventDefault());  // no scrolling
  // A trackpad's pinch comes as many small turns of the wheel with Ctrl held, so the zoom follows their size.
  on("wheel", event => {
    if (!event.ctrlKey && !event.metaKey) return;
    event.preventDefault();
    const pixels = event.deltaMode ? 30 * event.deltaY : event.deltaY;
    zoomBy(Math.exp(-clamp(pixels, -30, 30) / 100), fromMiddle(event));
  });

  search.oninput = () => goToMatch(-1);
  search.onkeydown = event => { if (event.key === "Enter") goToMatch(chosen); };
  element("graph-in").onclick = () => zoomBy(2);
  element("graph-out").onclick = () => zoomBy(0.5);
  element("graph-reset").onclick = () => show(view, 1);
  addEventListener("resize", redraw);
  show(view, 1);
})();
