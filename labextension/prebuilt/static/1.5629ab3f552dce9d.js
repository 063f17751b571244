"use strict";(self.rspackChunkcudadoc=self.rspackChunkcudadoc||[]).push([[1],{20(e,t,o){var r=o(21),n=o.n(r),a=o(22),c=(o.n(a))()(n());c.push([e.id,`/* The marks differ in pattern as well as in colour. */
.cm-editor .cm-line.cudadoc-line-fails {
  background: rgb(229 57 53 / 16%);
  box-shadow: inset 3px 0 0 rgb(229 57 53);
}

.cm-editor .cm-line.cudadoc-line-warns {
  background: rgb(232 160 20 / 16%);
  box-shadow: inset 3px 0 0 rgb(232 160 20);
}

.cm-editor .cm-line.cudadoc-line-origin {
  background:
    repeating-linear-gradient(rgb(232 160 20) 0 3px, transparent 3px 5px) left / 3px 100% no-repeat,
    rgb(232 160 20 / 16%);
}

.cm-editor .cm-line.cudadoc-line-changed {
  background: rgb(56 160 80 / 20%);
  box-shadow: inset 3px 0 0 rgb(56 160 80);
}

.cudadoc-fix-button {
  background: rgb(25 118 210);
  border: none;
  border-radius: 3px;
  color: white;
  cursor: pointer;
  font: inherit;
  margin: 2px 0 2px 8px;
  padding: 3px 12px;
  white-space: nowrap;
}

.cudadoc-fix-button:hover {
  background: rgb(21 101 192);
}

/* Where the cell can be resumed, that is the way on, and its button the only bright one. */
.cudadoc-report:has(.cudadoc-offer) .cudadoc-fix-button {
  background: var(--jp-layout-color2);
  color: var(--jp-ui-font-color1);
}

/* A fix that can be applied need not be copied. */
.jp-OutputArea:has(.cudadoc-fix-button) .cudadoc-copy-passed {
  display: none;
}

/* Without this extension a location leads nowhere, so only here does it look like a link. */
.jp-Notebook .cudadoc-location {
  color: var(--jp-content-link-color);
  cursor: pointer;
  opacity: 1 !important;

  /* An underline would hide the underscores of a name such as __getitem__. */
  background: rgb(66 133 214 / 12%);
  border-radius: 3px;
  padding: 1px 4px;
}

.jp-Notebook .cudadoc-location:hover {
  background: rgb(66 133 214 / 26%);
}

/* The GPU's assertion lines and the traceback would push the report off the screen. They scroll instead. */
.jp-OutputArea-child:has(~ .jp-OutputArea-child .cudadoc-report) > [data-mime-type='application/vnd.jupyter.stderr'] > pre {
  max-height: 6lh;
  overflow-y: auto;
}

/* The controls die with their kernel. The report above them stays, and needs no "Loading widget..." or
   "model not found" beneath it. */
.jp-OutputArea-child:has(.cudadoc-controls.jupyter-widgets-disconnected) {
  display: none;
}

/* A report from a kernel carries this rule itself, for pages without the extension. Older reports do not. */
.jp-OutputArea-child:has(.cudadoc-report) ~ .jp-OutputArea-child > .lm-Panel.jp-OutputArea-output:not(:has(*)) {
  display: none;
}

.cudadoc-status-item {
  background: none;
  border: none;
  color: var(--jp-ui-font-color1);
  cursor: pointer;
  font: var(--jp-ui-font-size1) var(--jp-ui-font-family);
  padding: 0 6px;
  white-space: nowrap;
}

.cudadoc-status-item[data-status='lost'] {
  background: rgb(198 40 40);
  color: white;
  font-weight: bold;
}

.cudadoc-output {
  margin: 0;
  overflow-wrap: anywhere;
  white-space: pre-wrap;
}
`,""]),o.d(t,{},{A:c})},22(e){e.exports=function(e){var t=[];return t.toString=function(){return this.map(function(t){var o="",r=void 0!==t[5];return t[4]&&(o+="@supports (".concat(t[4],") {")),t[2]&&(o+="@media ".concat(t[2]," {")),r&&(o+="@layer".concat(t[5].length>0?" ".concat(t[5]):""," {")),o+=e(t),r&&(o+="}"),t[2]&&(o+="}"),t[4]&&(o+="}"),o}).join("")},t.i=function(e,o,r,n,a){"string"==typeof e&&(e=[[null,e,void 0]]);var c={};if(r)for(var i=0;i<this.length;i++){var d=this[i][0];null!=d&&(c[d]=!0)}for(var s=0;s<e.length;s++){var u=[].concat(e[s]);r&&c[u[0]]||(void 0!==a&&(void 0===u[5]||(u[1]="@layer".concat(u[5].length>0?" ".concat(u[5]):""," {").concat(u[1],"}")),u[5]=a),o&&(u[2]&&(u[1]="@media ".concat(u[2]," {").concat(u[1],"}")),u[2]=o),n&&(u[4]?(u[1]="@supports (".concat(u[4],") {").concat(u[1],"}"),u[4]=n):u[4]="".concat(n)),t.push(u))}},t}},21(e){e.exports=function(e){return e[1]}},13(e,t,o){o.r(t);var r=o(14),n=o.n(r),a=o(15),c=o.n(a),i=o(16),d=o.n(i),s=o(17),u=o.n(s),p=o(18),l=o.n(p),h=o(19),f=o.n(h),b=o(20),m={};m.styleTagTransform=f(),m.setAttributes=u(),m.insert=d().bind(null,"head"),m.domAPI=c(),m.insertStyleElement=l(),n()(b.A,m);let g=b.A&&b.A.locals?b.A.locals:void 0;o.d(t,{},{default:g})},14(e){var t=[];function o(e){for(var o=-1,r=0;r<t.length;r++)if(t[r].identifier===e){o=r;break}return o}function r(e,r){for(var n={},a=[],c=0;c<e.length;c++){var i=e[c],d=r.base?i[0]+r.base:i[0],s=n[d]||0,u="".concat(d," ").concat(s);n[d]=s+1;var p=o(u),l={css:i[1],media:i[2],sourceMap:i[3],supports:i[4],layer:i[5]};if(-1!==p)t[p].references++,t[p].updater(l);else{var h=function(e,t){var o=t.domAPI(t);return o.update(e),function(t){t?(t.css!==e.css||t.media!==e.media||t.sourceMap!==e.sourceMap||t.supports!==e.supports||t.layer!==e.layer)&&o.update(e=t):o.remove()}}(l,r);r.byIndex=c,t.splice(c,0,{identifier:u,updater:h,references:1})}a.push(u)}return a}e.exports=function(e,n){var a=r(e=e||[],n=n||{});return function(e){e=e||[];for(var c=0;c<a.length;c++){var i=o(a[c]);t[i].references--}for(var d=r(e,n),s=0;s<a.length;s++){var u=o(a[s]);0===t[u].references&&(t[u].updater(),t.splice(u,1))}a=d}}},16(e){var t={};e.exports=function(e,o){var r=function(e){if(void 0===t[e]){var o=document.querySelector(e);if(window.HTMLIFrameElement&&o instanceof window.HTMLIFrameElement)try{o=o.contentDocument.head}catch(e){o=null}t[e]=o}return t[e]}(e);if(!r)throw Error("Couldn't find a style target. This probably means that the value for the 'insert' parameter is invalid.");r.appendChild(o)}},18(e){e.exports=function(e){var t=document.createElement("style");return e.setAttributes(t,e.attributes),e.insert(t,e.options),t}},17(e,t,o){e.exports=function(e){var t=o.nc;t&&e.setAttribute("nonce",t)}},15(e){e.exports=function(e){if("u"<typeof document)return{update:function(){},remove:function(){}};var t=e.insertStyleElement(e);return{update:function(o){var r,n,a;r="",o.supports&&(r+="@supports (".concat(o.supports,") {")),o.media&&(r+="@media ".concat(o.media," {")),(n=void 0!==o.layer)&&(r+="@layer".concat(o.layer.length>0?" ".concat(o.layer):""," {")),r+=o.css,n&&(r+="}"),o.media&&(r+="}"),o.supports&&(r+="}"),(a=o.sourceMap)&&"u">typeof btoa&&(r+="\n/*# sourceMappingURL=data:application/json;base64,".concat(btoa(unescape(encodeURIComponent(JSON.stringify(a))))," */")),e.styleTagTransform(r,t,e.options)},remove:function(){var e;null===(e=t).parentNode||e.parentNode.removeChild(e)}}}},19(e){e.exports=function(e,t){if(t.styleSheet)t.styleSheet.cssText=e;else{for(;t.firstChild;)t.removeChild(t.firstChild);t.appendChild(document.createTextNode(e))}}}}]);